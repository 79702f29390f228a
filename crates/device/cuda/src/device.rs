//! A GPU as a [`Device`].

use std::io;
use std::sync::Arc;

use flowrig_device::parameters::HostParameters;
use flowrig_device::{Device, Executable, Settings};
use flowrig_weights::Weights;

use crate::driver::Compiler;
use crate::executable::CudaExecutable;
use crate::gpu::Gpu;

impl Device for Gpu {
    fn compile(&self, weights: &Weights, settings: &Settings) -> io::Result<Box<dyn Executable>> {
        let parameters = HostParameters::of(weights, settings.weight_format)?;
        Ok(Box::new(CudaExecutable::load(self, Arc::clone(&weights.program), parameters, settings)?))
    }

    fn multiplies_fp8(&self) -> bool {
        self.has_fp8 && self.compiler().is_ok_and(Compiler::knows_fp8)
    }
}
