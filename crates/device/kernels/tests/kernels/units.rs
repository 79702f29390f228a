//! Checks the matrix units at the edges of their own tiles. The other tests of linear layers run on them too.

use flowrig_kernels::{Isa, Kernels, Store};
use flowrig_quant::Activation;

use crate::linear::{FORMATS, exact_rows, pack, reference};
use crate::{assert_close, bits, isas, matrix_of, nan_matrix, random_rows};

fn units() -> Vec<Isa> {
    let units = Vec::from_iter(isas().filter(|isa| ["amx", "amx-model", "neon-i8mm"].contains(&isa.name())));
    if units.is_empty() {
        eprintln!("skipped: this CPU has no matrix unit, and lacks the vectors that the model of AMX needs");
    }
    units
}

#[test]
fn any_number_of_rows_matches_the_reference() {
    let (weights, rows) = (exact_rows(1, 70, 130), exact_rows(2, 67, 130));
    for (format, tolerance) in FORMATS.into_iter().zip([0.0, 1e-5]) {
        let expected = Vec::from_iter(rows.iter().map(|row| reference(format, row, &weights)));
        for isa in units() {
            let mut kernels = Kernels::new(isa, 1).unwrap();
            let linear = pack(&mut kernels, &weights, format, Activation::None, None);
            let input = matrix_of(&mut kernels, &rows);
            for count in 1..rows.len() {
                // Each first row differs from the last call's, so rows that were staged then would be wrong now.
                let (own, case) = (count % 2..count % 2 + count, format!("{} {format} {count}", isa.name()));
                let mut output = nan_matrix(&mut kernels, rows.len(), weights.len());
                kernels.project(&input, own.clone(), None, &linear, &mut output, Store::Overwrite);
                for (row, expected) in expected.iter().enumerate() {
                    match own.contains(&row) {
                        true => assert_close(output.row(row), expected, tolerance, &case),
                        false => assert!(output.row(row).iter().all(|value| value.is_nan()), "{case}"),
                    }
                }
            }
        }
    }
}

#[test]
fn rows_too_long_to_stage_at_once_match_the_reference() {
    let (weights, rows) = (exact_rows(8, 1, 16_500), exact_rows(9, 35, 16_500));
    for isa in units().into_iter().filter(|isa| isa.name().starts_with("amx")) {
        let mut kernels = Kernels::new(isa, 1).unwrap();
        let linear = pack(&mut kernels, &weights, FORMATS[1], Activation::None, None);
        let (input, mut output) = (matrix_of(&mut kernels, &rows), nan_matrix(&mut kernels, rows.len(), 1));
        kernels.project(&input, 0..rows.len(), None, &linear, &mut output, Store::Overwrite);
        for (index, row) in rows.iter().enumerate() {
            assert_close(output.row(index), &reference(FORMATS[1], row, &weights), 1e-5, isa.name());
        }
    }
}

#[test]
fn new_values_in_the_same_rows_are_multiplied() {
    let weights = random_rows(3, 20, 64);
    for (isa, format) in units().into_iter().flat_map(|isa| [(isa, FORMATS[0]), (isa, FORMATS[1])]) {
        let mut kernels = Kernels::new(isa, 1).unwrap();
        let linear = pack(&mut kernels, &weights, format, Activation::None, None);
        for rows in [random_rows(4, 7, 64), random_rows(5, 7, 64)] {
            let (input, mut output) = (matrix_of(&mut kernels, &rows), nan_matrix(&mut kernels, 7, 20));
            kernels.project(&input, 0..7, None, &linear, &mut output, Store::Overwrite);
            assert_close(output.row(6), &reference(format, &rows[6], &weights), 0.05, isa.name());
        }
    }
}

/// This shows that bf16 reaches the tiles at all, and why `amx` has a fingerprint of its own.
#[test]
fn amx_rounds_bf16_unlike_avx512() {
    let (weights, rows) = (random_rows(6, 64, 256), random_rows(7, 1, 256));
    let product = |isa| {
        let mut kernels = Kernels::new(isa, 1).unwrap();
        let linear = pack(&mut kernels, &weights, FORMATS[1], Activation::None, None);
        let (input, mut output) = (matrix_of(&mut kernels, &rows), nan_matrix(&mut kernels, 1, 64));
        kernels.project(&input, 0..1, None, &linear, &mut output, Store::Overwrite);
        output.row(0).to_vec()
    };
    for isa in units().into_iter().filter(|isa| isa.name().starts_with("amx")) {
        let vectors = Isa::available().into_iter().find(|isa| isa.name() == "avx512-vnni-bf16").unwrap();
        assert_close(&product(isa), &product(vectors), 1e-5, isa.name());
        assert_ne!(bits(&product(isa)), bits(&product(vectors)));
    }
}
