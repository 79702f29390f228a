//! Assigns each paged cache, which is the KV of one attention sublayer, to one of a sequence's block tables.
//!
//! Caches with different windows need different tables, since a window's table lets go of the blocks behind it. All
//! tables draw on one pool of equal blocks, so that a block that one lets go of can serve any other. The caches are
//! therefore dealt to tables that each hold about the same number of values for a token.

/// A table with fewer values than the largest wastes the rest of its blocks. For the caches of each window, that waste
/// may be at most `1 / MAX_WASTE` of their size.
const MAX_WASTE: usize = 8;

#[derive(Debug, PartialEq)]
pub struct BlockTables {
    /// The window of each table.
    pub windows: Vec<Option<usize>>,
    /// The table of each cache.
    pub of_cache: Vec<usize>,
}

impl BlockTables {
    /// Takes the window of each cache and its number of values for a token. It makes as few tables as it can, since
    /// each has to be kept and sent for every sequence.
    pub fn new(caches: &[(Option<usize>, usize)]) -> Self {
        let mut totals: Vec<(Option<usize>, usize)> = Vec::new();
        for &(window, size) in caches {
            match totals.iter_mut().find(|(known, _)| *known == window) {
                Some((_, total)) => *total += size,
                None => totals.push((window, size)),
            }
        }
        let largest = caches.iter().map(|&(_, size)| size).max().unwrap_or(1);
        let fits =
            |size: &usize| totals.iter().all(|(_, total)| total.next_multiple_of(*size) - total <= total / MAX_WASTE);
        let candidates = (1..=caches.len()).map(|count| count * largest).chain(totals.iter().map(|&(_, total)| total));
        let table_size = candidates.filter(fits).fold(largest, usize::max);

        let mut tables = Self { windows: Vec::new(), of_cache: vec![0; caches.len()] };
        for (window, total) in totals {
            // Each cache goes to the emptiest table, so a stage of a pipeline also has about as much of each table.
            let mut filled = vec![0; total.div_ceil(table_size)];
            for (cache, &(_, size)) in caches.iter().enumerate().filter(|(_, cache)| cache.0 == window) {
                let emptiest = (0..filled.len()).min_by_key(|&table| filled[table]).expect("a window has a table");
                filled[emptiest] += size;
                tables.of_cache[cache] = tables.windows.len() + emptiest;
            }
            tables.windows.extend(filled.iter().map(|_| window));
        }
        tables
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Every layer has a window but each `period`-th, whose cache has `full_size` values where the others have 4,096.
    fn tables(period: usize, layers: usize, full_size: usize) -> BlockTables {
        let cache = |layer: usize| if layer.is_multiple_of(period) { (None, full_size) } else { (Some(512), 4096) };
        BlockTables::new(&Vec::from_iter((1..=layers).map(cache)))
    }

    #[test]
    fn tables_are_few_and_nearly_full() {
        assert_eq!(tables(1, 3, 4096), BlockTables { windows: vec![None], of_cache: vec![0; 3] });
        assert_eq!(tables(2, 4, 4096), BlockTables { windows: vec![Some(512), None], of_cache: vec![0, 1, 0, 1] });
        // Gemma 3 27B has 52 layers with a window and 10 without, which makes tables of 11 layers.
        assert_eq!(tables(6, 62, 4096).windows.len(), 6);
        assert_eq!(tables(3, 6, 4096).of_cache, [0, 1, 2, 0, 1, 2]);
    }

    #[test]
    fn tables_are_balanced_by_their_values_and_not_by_their_layers() {
        assert_eq!(tables(3, 6, 8192).of_cache, [0, 0, 1, 0, 0, 1]);
        assert_eq!(tables(3, 6, 2048).windows.len(), 5);
    }
}
