//! Starts the CPU's threads, and loads programs onto them.

use std::io;
use std::sync::Arc;

use flowrig_device::parameters::HostParameters;
use flowrig_device::{Device, Executable, Settings};
use flowrig_kernels::{CoreShare, Isa, Kernels, Peaks};
use flowrig_program::{Buffer, Program};
use flowrig_quant::{CacheFormat, FloatFormat};
use flowrig_weights::Weights;

use crate::caches::Caches;
use crate::executable::CpuExecutable;
use crate::parameters::Parameters;

/// The head runs on this many rows at a time, which is enough to be bound by arithmetic and keeps the logits small.
const HEAD_ROWS: usize = 64;

/// A pool of threads with an instruction set. The programs that are compiled on it take turns on those threads.
pub struct Cpu {
    kernels: Kernels,
}

impl Cpu {
    pub fn new(isa: Isa, threads: usize) -> io::Result<Self> {
        Self::on_share(isa, threads, CoreShare::ALL)
    }

    /// Uses only a share of the cores, for a rank whose host has other ranks.
    pub fn on_share(isa: Isa, threads: usize, share: CoreShare) -> io::Result<Self> {
        Kernels::on_share(isa, threads, share).map(|kernels| Self { kernels })
    }

    /// Measures arithmetic and bandwidth in about a second. It reads `bytes`, which should be far more than the caches
    /// hold.
    pub fn measure_peaks(&mut self, bytes: usize) -> io::Result<Peaks> {
        self.kernels.measure_peaks(bytes)
    }

    /// Loads a program whose linear layers are all dense, with parameters that need not come from a checkpoint. Tests use this.
    #[doc(hidden)]
    pub fn load_handmade(
        &self,
        program: Arc<Program>,
        parameters: HostParameters,
        settings: &Settings,
    ) -> io::Result<Box<dyn Executable>> {
        self.load(Arc::clone(&program), settings, |kernels| Parameters::handmade(kernels, &program, parameters))
    }

    pub(crate) fn load(
        &self,
        program: Arc<Program>,
        settings: &Settings,
        load_parameters: impl FnOnce(&mut Kernels) -> io::Result<Parameters>,
    ) -> io::Result<Box<dyn Executable>> {
        let mut kernels = self.kernels.sibling();
        let layout = Caches::layout(&program, &settings.cache)?;
        let parameters = load_parameters(&mut kernels)?;
        let id_kinds = program.id_kinds();
        let sees_whole_crops = program.sees_whole_crops();
        let head_rows = HEAD_ROWS.min(settings.max_step_tokens);
        let allocate =
            |buffer: &Buffer| kernels.matrix(buffer.rows(settings.max_step_tokens, head_rows), buffer.columns);
        let buffers = program.buffers.iter().map(allocate).collect::<io::Result<_>>()?;
        Ok(Box::new(CpuExecutable {
            caches: Caches::allocate(&mut kernels, &program, layout, &settings.cache)?,
            kernels,
            buffers,
            program,
            parameters,
            head_rows,
            id_kinds,
            sees_whole_crops,
            rounds_attention: !matches!(settings.cache.format, CacheFormat::Float(FloatFormat::F32 | FloatFormat::F16)),
            batches: Vec::new(),
            answers: Vec::new(),
        }))
    }
}

impl Device for Cpu {
    fn compile(&self, weights: &Weights, settings: &Settings) -> io::Result<Box<dyn Executable>> {
        let format_of = |id| weights.served_format(id, settings.weight_format);
        let load_parameters = |kernels: &mut Kernels| Parameters::load(kernels, weights, format_of);
        self.load(Arc::clone(&weights.program), settings, load_parameters)
    }
}
