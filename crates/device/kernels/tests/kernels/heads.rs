//! The projection of each head by its own matrix, against plain dot products.

use std::ops::Range;

use flowrig_kernels::LinearSource;
use flowrig_quant::{Activation, FloatFormat};

use crate::{assert_close, bits, dot, kernels_for_each_isa, matrix_of, nan_matrix, random_rows};

/// More rows than one task takes.
const ROWS: usize = 53;

#[test]
fn each_head_meets_its_own_matrix_in_the_same_bits_in_any_batch() {
    let formats = [(FloatFormat::F32, 1e-5), (FloatFormat::F16, 1e-2), (FloatFormat::Bf16, 5e-2)];
    for ([heads, passed, inputs, outputs], (format, tolerance)) in
        [[3, 0, 65, 64], [2, 6, 12, 131], [5, 16, 20, 7]].into_iter().zip(formats)
    {
        let weights = random_rows(1, heads * outputs, inputs);
        let read_rows = |rows: Range<usize>, values: &mut [f32]| {
            values.copy_from_slice(&weights[rows].concat());
            Ok(())
        };
        let activation = Activation::None;
        let source = LinearSource { inputs, outputs: weights.len(), activation, read_rows: &read_rows, bias: None };
        let rows = random_rows(2, ROWS, heads * (passed + inputs) + 3);
        for mut kernels in kernels_for_each_isa(2) {
            let linears = kernels.pack_heads(&source, heads, format).unwrap();
            let input = matrix_of(&mut kernels, &rows);
            let [mut together, mut alone] =
                [(); 2].map(|()| nan_matrix(&mut kernels, ROWS, heads * (passed + outputs)));
            kernels.project_heads(&input, 0..ROWS, passed, &linears, &mut together);
            for (index, row) in rows.iter().enumerate() {
                kernels.project_heads(&input, index..index + 1, passed, &linears, &mut alone);
                let mut expected = Vec::new();
                for (head, weights) in row.chunks(passed + inputs).zip(weights.chunks(outputs)) {
                    expected.extend(&head[..passed]);
                    expected.extend(weights.iter().map(|weights| dot(weights, &head[passed..])));
                }
                assert_close(together.row(index), &expected, tolerance, kernels.isa().name());
                assert_eq!(bits(together.row(index)), bits(alone.row(index)));
            }
        }
    }
}
