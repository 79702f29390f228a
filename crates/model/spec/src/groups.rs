//! Sorts layers into groups, each of which has one window and one block table.
//!
//! A block holds some positions of one group's layers. Groups are of one size, so that they can share a pool, and the
//! blocks that a window lets go of serve any other layer.

/// Some groups of a window may be short, which wastes at most this share of that window's layers.
const MAX_WASTE: usize = 8;

#[derive(Debug, PartialEq)]
pub struct Groups {
    pub windows: Vec<Option<usize>>,
    pub of_layer: Vec<usize>,
}

impl Groups {
    /// As few as possible, since each is a table to keep and to send.
    pub fn new(layers: &[Option<usize>]) -> Self {
        let mut kinds = layers.to_vec();
        kinds.sort_unstable();
        let counts: Vec<_> = kinds.chunk_by(PartialEq::eq).map(<[_]>::len).collect();
        let fits = |size: &usize| counts.iter().all(|count| count.next_multiple_of(*size) - count <= count / MAX_WASTE);
        let size = (1..=layers.len()).rev().find(fits).expect("groups of one waste nothing");
        let (mut windows, mut of_layer) = (Vec::new(), vec![0; layers.len()]);
        for window in layers {
            if !windows.contains(window) {
                let alike = Vec::from_iter((0..layers.len()).filter(|&layer| layers[layer] == *window));
                // Dealt out in turn, so that a stage of a pipeline has about as many layers of each group.
                let groups = windows.len()..windows.len() + alike.len().div_ceil(size);
                windows.resize(groups.end, *window);
                alike.into_iter().zip(groups.cycle()).for_each(|(layer, group)| of_layer[layer] = group);
            }
        }
        Self { windows, of_layer }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn groups_are_few_and_nearly_full() {
        let every = |period: usize, layers: usize| {
            Groups::new(&Vec::from_iter((1..=layers).map(|layer| (layer % period != 0).then_some(512))))
        };
        assert_eq!(every(1, 3), Groups { windows: vec![None], of_layer: vec![0; 3] });
        assert_eq!(every(2, 4), Groups { windows: vec![Some(512), None], of_layer: vec![0, 1, 0, 1] });
        // Gemma 3 27B: 52 layers with a window and 10 without, in groups of 11.
        assert_eq!(every(6, 62).windows.len(), 6);
        assert_eq!(every(3, 6).of_layer, [0, 1, 2, 0, 1, 2]);
    }
}
