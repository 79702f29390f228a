//! Makes random linear layers in every kind of format, together with the plain weights that their codes stand for.

use std::ops::Range;

use flowrig_device::parameters::{Fp8Reader, LinearReader};
use flowrig_quant::groups::{BLOCK, Codes, Layout, Part, Row, Scheme};
use flowrig_quant::packed::fp8_value;
use flowrig_quant::{Activation, FloatFormat, WeightFormat, int4, int8, mxfp4};
use flowrig_weights::{Fp8Row, Fp8Rows, Fp8Scaling, Rows};
use rand::prelude::*;

use super::values;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Bf16,
    F16,
    Int8,
    Int4,
    /// The inputs are reordered and rotated, and rotation blocks have four, six or eight bits.
    Calibrated,
    /// The first and the second half of the weight rows have these layouts, as in fused tensors of a GGUF file.
    Groups(Layout, Layout),
    /// This is only for a GPU that multiplies FP8 codes.
    Fp8(Fp8Scaling),
}

const fn layout(codes: Codes, group: usize, has_minima: bool) -> Layout {
    Layout { codes, group, has_minima }
}

/// These are the kinds that every GPU holds in a format of their own. wgpu holds bf16 as f16.
pub const KINDS: [Kind; 7] = [
    Kind::F16,
    Kind::Int8,
    Kind::Int4,
    Kind::Calibrated,
    Kind::Groups(mxfp4::LAYOUT, mxfp4::LAYOUT),
    Kind::Groups(layout(Codes::Two, 16, true), layout(Codes::linear(0), 32, true)),
    Kind::Groups(layout(Codes::linear(-8), 32, false), layout(Codes::Six, 16, false)),
];

impl Kind {
    fn fp8_scaling(self) -> Option<Fp8Scaling> {
        if let Self::Fp8(scaling) = self { Some(scaling) } else { None }
    }

    fn scheme(self, random: &mut StdRng, rows: usize, inputs: usize) -> Option<Scheme> {
        let mut codes = || *[int4::LAYOUT.codes, int4::LAYOUT.codes, Codes::Six, Codes::Eight].choose(random).unwrap();
        match self {
            Self::Int4 => {
                Some(Scheme { is_rotated: true, order: None, parts: vec![Part::uniform(rows, inputs, int4::LAYOUT)] })
            }
            Self::Calibrated => {
                let layouts = (0..inputs.div_ceil(BLOCK)).map(|_| layout(codes(), BLOCK, false)).collect();
                let mut order = Vec::from_iter(0..inputs as u32);
                order.shuffle(&mut StdRng::seed_from_u64(0));
                Some(Scheme { is_rotated: true, order: Some(order), parts: vec![Part { rows, layouts }] })
            }
            Self::Groups(first, second) => {
                let parts =
                    vec![Part::uniform(rows / 2, inputs, first), Part::uniform(rows - rows / 2, inputs, second)];
                Some(Scheme { is_rotated: false, order: None, parts })
            }
            _ => None,
        }
    }
}

fn random_row(random: &mut StdRng, inputs: usize, layouts: &[Layout]) -> Row {
    let mut row = Row::default();
    row.reset(inputs);
    for (block, &Layout { codes, group, has_minima }) in layouts.iter().enumerate() {
        let levels = codes.levels();
        row.levels[block * BLOCK..][..BLOCK].fill_with(|| *levels.choose(random).unwrap());
        for start in (block * BLOCK..(block + 1) * BLOCK).step_by(group) {
            let [scale, minimum] = [(); 2].map(|()| random.random_range(-16..=16) as f32 / 16.0);
            row.set_group(start, group, scale / levels.len() as f32, if has_minima { minimum / 4.0 } else { 0.0 });
        }
    }
    row
}

/// It may have any code but NaN. The scales bring the weights to the size of those of the other kinds.
fn random_fp8_row(random: &mut StdRng, inputs: usize, scaling: Fp8Scaling) -> Fp8Row {
    Fp8Row {
        codes: (0..inputs).map(|_| random.random_range(0..0x7F_u8) | random.random_range(0..2_u8) << 7).collect(),
        scales: (0..=scaling.scale_of(inputs - 1)).map(|_| random.random_range(0.002..0.008)).collect(),
    }
}

pub struct Layer {
    kind: Kind,
    pub inputs: usize,
    pub outputs: usize,
    pub activation: Activation,
    floats: Vec<f32>,
    groups: Option<(Scheme, Vec<Row>)>,
    fp8_rows: Vec<Fp8Row>,
    pub bias: Option<Vec<f32>>,
    /// These are the weight rows as the format has rounded them.
    weights: Vec<Vec<f32>>,
}

impl Layer {
    /// A layer with an activation also gets biases.
    pub fn new(random: &mut StdRng, kind: Kind, [inputs, outputs]: [usize; 2], activation: Activation) -> Self {
        let rows = outputs * activation.rows_per_output();
        let floats =
            Vec::from_iter(values(random, rows * inputs).into_iter().map(|weight| FloatFormat::Bf16.round(weight)));
        let groups = kind.scheme(random, rows, inputs).map(|scheme| {
            let layouts = scheme.parts.iter().flat_map(|part| std::iter::repeat_n(&part.layouts, part.rows));
            let rows = Vec::from_iter(layouts.map(|layouts| random_row(random, inputs, layouts)));
            (scheme, rows)
        });
        let fp8_rows = kind.fp8_scaling().map_or_else(Vec::new, |scaling| {
            Vec::from_iter((0..rows).map(|_| random_fp8_row(random, inputs, scaling)))
        });
        let restored = |row: &Row, scheme: &Scheme| {
            let mut values = row.values();
            if scheme.is_rotated {
                int8::rotate(&mut values);
            }
            let mut own = values.clone();
            scheme.order.iter().flatten().zip(values).for_each(|(&input, value)| own[input as usize] = value);
            own
        };
        let held = |(index, floats): (usize, &[f32])| match (kind, &groups) {
            (_, Some((scheme, rows))) => restored(&rows[index], scheme),
            (Kind::Fp8(scaling), _) => {
                let Fp8Row { codes, scales } = &fp8_rows[index];
                (0..inputs).map(|input| fp8_value(codes[input]) * scales[scaling.scale_of(input)]).collect()
            }
            (Kind::Int8, _) => int8::Row::encode(floats).decode(),
            _ => floats.to_vec(),
        };
        let weights = floats.chunks(inputs).enumerate().map(|row| held(row)[..inputs].to_vec()).collect();
        let bias = (activation != Activation::None).then(|| values(random, rows));
        Self { kind, inputs, outputs, activation, floats, groups, fp8_rows, bias, weights }
    }

    pub fn interpreted(&self) -> crate::Linear {
        crate::Linear::new(self.inputs, self.weights.concat(), self.bias.clone(), self.activation)
            .with_fp8_inputs(self.kind.fp8_scaling())
    }

    fn fp8_rows(&self) -> Fp8Rows<'_> {
        Box::new(|range: Range<usize>, rows: &mut [Fp8Row]| {
            rows.clone_from_slice(&self.fp8_rows[range]);
            Ok(())
        })
    }

    fn rows(&self) -> Rows<'_> {
        match &self.groups {
            Some((scheme, own)) => Rows::Groups(
                scheme.clone(),
                Box::new(|range: Range<usize>, rows: &mut [Row]| {
                    rows.clone_from_slice(&own[range]);
                    Ok(())
                }),
            ),
            None => Rows::Floats(Box::new(|range: Range<usize>, values: &mut [f32]| {
                values.copy_from_slice(&self.floats[range.start * self.inputs..range.end * self.inputs]);
                Ok(())
            })),
        }
    }

    pub fn reader(experts: &[Self]) -> LinearReader<'_> {
        let Self { kind, inputs, outputs, activation, .. } = experts[0];
        let format = match kind {
            Kind::Bf16 => WeightFormat::Float(FloatFormat::Bf16),
            Kind::F16 => WeightFormat::Float(FloatFormat::F16),
            Kind::Int8 => WeightFormat::Int8,
            Kind::Int4 => WeightFormat::Int4,
            _ => WeightFormat::Groups("test"),
        };
        let schemes = experts.iter().filter_map(|layer| Some(layer.groups.as_ref()?.0.clone())).collect();
        let open = Box::new(move |expert: usize| Ok((experts[expert].rows(), experts[expert].bias.clone())));
        let open_fp8 = move |expert: usize| Ok((experts[expert].fp8_rows(), experts[expert].bias.clone()));
        let fp8 = kind.fp8_scaling().map(|scaling| Fp8Reader { scaling, open: Box::new(open_fp8) });
        LinearReader { inputs, outputs, activation, format, experts: experts.len(), schemes, open, fp8 }
    }
}
