//! Checks that the model faults where a CPU would, and that the check at start-up notices a unit that is wrong.

use std::panic::catch_unwind;

use super::model::Model;
use super::{BLOCK_STEPS, Config, Instructions, Vectors, detect};

fn model() -> Option<Model> {
    let model = Vectors::detect().map(Model);
    if model.is_none() {
        eprintln!("skipped: the model of AMX needs AVX-512 with BF16");
    }
    model
}

#[test]
fn the_model_faults_on_wrong_configurations() {
    let Some(model) = model() else { return };
    let fault = |change: fn(&mut Config), work: fn(Model)| {
        let mut config = Config::for_steps(BLOCK_STEPS);
        change(&mut config);
        let panic = catch_unwind(|| {
            model.load_config(&config);
            work(model);
        });
        let panic = panic.err()?;
        let message = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        Some(message?[..3].to_owned())
    };
    let dot = Model::dot_int8::<0, 1, 2>;
    assert_eq!(fault(|_| (), dot), None);
    let refused: [fn(&mut Config); 5] = [
        |config| config.palette = 2,
        |config| config.reserved[3] = 1,
        |config| config.rows[0] = 17,
        |config| config.row_bytes[7] = 0,
        |config| (config.rows[8], config.row_bytes[8]) = (1, 4),
    ];
    refused.into_iter().for_each(|change| assert_eq!(fault(change, dot).unwrap(), "#GP"));
    let unusable: [fn(&mut Config); 5] = [
        |config| config.palette = 0,
        |config| (config.rows[1], config.row_bytes[1]) = (0, 0),
        |config| config.rows[1] = 15,
        |config| config.rows[2] = 8,
        |config| config.row_bytes[0] = 62,
    ];
    unusable.into_iter().for_each(|change| assert_eq!(fault(change, dot).unwrap(), "#UD"));
    assert_eq!(fault(|_| (), Model::dot_bf16::<0, 1, 1>).unwrap(), "#UD");
}

#[test]
fn the_check_restores_a_foreign_configuration_and_refuses_wrong_sums() {
    /// A unit that leaves stale sums in one of its tiles.
    #[derive(Clone, Copy)]
    struct Faulty(Model);

    impl Instructions for Faulty {
        fn load_config(self, config: &Config) {
            self.0.load_config(config);
        }
        fn config(self) -> Config {
            self.0.config()
        }
        fn zero<const TILE: usize>(self) {
            if TILE != 3 {
                self.0.zero::<TILE>();
            }
        }
        fn load<const TILE: usize>(self, bytes: &[u8], stride: usize) {
            self.0.load::<TILE>(bytes, stride);
        }
        fn stream<const TILE: usize>(self, bytes: &[u8], stride: usize) {
            self.0.stream::<TILE>(bytes, stride);
        }
        fn store<const TILE: usize>(self, bytes: &mut [u8], stride: usize) {
            self.0.store::<TILE>(bytes, stride);
        }
        fn dot_int8<const SUMS: usize, const INPUTS: usize, const WEIGHTS: usize>(self) {
            self.0.dot_int8::<SUMS, INPUTS, WEIGHTS>();
        }
        fn dot_bf16<const SUMS: usize, const INPUTS: usize, const WEIGHTS: usize>(self) {
            self.0.dot_bf16::<SUMS, INPUTS, WEIGHTS>();
        }
    }

    let Some(model) = model() else { return };
    let mut foreign = Config::for_steps(BLOCK_STEPS);
    foreign.rows[4] = 3;
    model.load_config(&foreign);
    assert_eq!(detect::check(model.0, model), Ok(()));
    let refusal = detect::check(model.0, Faulty(model)).unwrap_err();
    assert_eq!(refusal, "its Int8 sums for 16 rows differ from those of AVX-512");
}
