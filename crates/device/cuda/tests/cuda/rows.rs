//! Checks the small operations on rows: convolutions, gates, norms and selections.

use flowrig_device::Batch;
use flowrig_interpreter::handmade::{Model, convolution, rows, run, streams, values};
use flowrig_program::Operation;
use rand::prelude::*;

use crate::on_first_gpu;

#[test]
fn a_convolution_matches_the_interpreter_in_the_same_bits_however_its_state_travels() {
    on_first_gpu(convolution::check);
}

#[test]
fn a_normalised_row_is_added() {
    on_first_gpu(|load| rows::check_norms(load, &[1, 63, 512, 2049]));
}

#[test]
fn values_are_multiplied_by_their_gates() {
    on_first_gpu(rows::check_gates);
}

#[test]
fn operations_on_streams_match_the_interpreter() {
    on_first_gpu(streams::check);
}

#[test]
fn selected_rows_are_copied() {
    const COLUMNS: usize = 513;
    let mut model = Model::new(4);
    let [input, output] = [(); 2].map(|()| model.buffer(COLUMNS));
    let inputs = values(&mut StdRng::seed_from_u64(2), 4 * COLUMNS);
    on_first_gpu(|load| {
        let [actual, expected] = [load(&model), model.interpreted()].map(|mut side| {
            side.write_rows(input, 0..4, &inputs);
            side.write_rows(output, 0..4, &[1.0; 4 * COLUMNS]);
            let batch = Batch { rows: 1..4, selected: &[3, 0, 3], ..Batch::default() };
            run(side.as_mut(), Operation::Select { input, output }, &batch);
            side.read_rows(output, 0..4).unwrap()
        });
        assert_eq!(actual, expected);
    });
}
