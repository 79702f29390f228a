//! Runs the handmade checks that need no linear layer on the CPU, whose products have tests in the kernels' crate.

use flowrig_cpu::{Cpu, Isa};
use flowrig_interpreter::handmade::{Load, convolution, rows, scan, streams};

fn on_each_isa(threads: usize, check: impl Fn(Load)) {
    for isa in Isa::available() {
        let cpu = Cpu::new(isa, threads).unwrap();
        check(&|model| {
            cpu.load_without_linears(model.program.clone().into(), model.parameters(), &model.settings).unwrap()
        });
    }
}

#[test]
fn a_convolution_matches_the_interpreter_in_the_same_bits_however_its_state_travels() {
    on_each_isa(1, convolution::check);
}

/// One thread takes whole heads, while three share the columns of a head.
#[test]
fn a_scan_matches_the_interpreter_in_the_same_bits_however_its_state_travels() {
    for threads in [1, 3] {
        on_each_isa(threads, |load| scan::check(load, &scan::CASES, 24));
    }
}

#[test]
fn gates_match_the_interpreter() {
    on_each_isa(2, rows::check_gates);
}

#[test]
fn columns_are_normalised() {
    on_each_isa(2, |load| rows::check_norms(load, &[1, 63, 70, 1100]));
}

#[test]
fn operations_on_streams_match_the_interpreter() {
    on_each_isa(2, streams::check);
}
