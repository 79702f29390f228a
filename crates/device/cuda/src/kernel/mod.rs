//! Compiles the kernels in `src/kernels` for a model's shapes, and keeps them loaded.

mod text;

use std::collections::HashMap;
use std::fmt::Write;
use std::io;
use std::marker::PhantomData;
use std::sync::Arc;

use bytemuck::Pod;
use rayon::prelude::*;

pub use self::text::KernelText;
use crate::driver::{Context, Function};
use crate::gpu::Gpu;

macro_rules! header {
    ($name:literal) => {
        ($name, include_str!(concat!("../kernels/", $name)))
    };
}

const HEADERS: &[(&str, &str)] = &[
    header!("attention.cuh"),
    header!("attention_copies.cuh"),
    header!("attention_heads.cuh"),
    header!("attention_pipeline.cuh"),
    header!("attention_softmax.cuh"),
    header!("cache.cuh"),
    header!("collectives.cuh"),
    header!("common.cuh"),
    header!("gather.cuh"),
    header!("heads.cuh"),
    header!("index.cuh"),
    header!("layer_norm.cuh"),
    header!("logits.cuh"),
    header!("operand.cuh"),
    header!("primitives.cuh"),
    header!("ranking.cuh"),
    header!("product.cuh"),
    header!("product_copies.cuh"),
    header!("product_output.cuh"),
    header!("product_runs.cuh"),
    header!("rotation.cuh"),
    header!("scan.cuh"),
    header!("scan_heads.cuh"),
    header!("scan_state.cuh"),
    header!("sigmoid.cuh"),
    header!("stages.cuh"),
    header!("streams.cuh"),
    header!("types.cuh"),
    header!("weights.cuh"),
];

/// Returns the [`Source`] in `src/kernels` whose file and kernel have this name.
macro_rules! source {
    ($name:literal) => {
        $crate::kernel::Source {
            name: $name,
            text: include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/src/kernels/", $name, ".cu")),
        }
    };
}
pub(crate) use source;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Source {
    pub name: &'static str,
    pub text: &'static str,
}

/// A source with all that it is compiled for.
#[derive(Clone, Debug)]
pub(crate) struct Variant {
    pub source: Source,
    /// Each of these becomes a macro.
    pub constants: Vec<(&'static str, usize)>,
    pub threads: usize,
    pub shared_bytes: usize,
}

/// Refers to a kernel whose arguments are an `A`.
pub(crate) struct Kernel<A> {
    pub index: usize,
    arguments: PhantomData<fn(A)>,
}

impl<A> Clone for Kernel<A> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<A> Copy for Kernel<A> {}

struct Entry {
    variant: Variant,
    /// The macros that come before the source.
    prelude: String,
    function: Option<Function>,
}

impl Entry {
    fn text(&self) -> KernelText {
        let Source { name, text } = self.variant.source;
        KernelText { name, text: format!("{}#line 1\n{text}", self.prelude) }
    }
}

/// The kernels that a model may launch. Each is compiled when it is first needed.
pub(crate) struct Kernels {
    context: Arc<Context>,
    gpu: Gpu,
    entries: Vec<Entry>,
    indices: HashMap<(&'static str, String), usize>,
}

impl Kernels {
    pub fn new(context: &Arc<Context>, gpu: &Gpu) -> Self {
        Self { context: Arc::clone(context), gpu: gpu.clone(), entries: Vec::new(), indices: HashMap::new() }
    }

    pub fn declare<A: Pod>(&mut self, variant: Variant) -> Kernel<A> {
        let shared = [
            ("THREADS", variant.threads),
            ("SHARED_BYTES", variant.shared_bytes),
            ("ARGUMENT_BYTES", size_of::<A>()),
            ("HOPPER", self.gpu.is_hopper.into()),
        ];
        let mut prelude = String::new();
        for (name, value) in shared.iter().chain(&variant.constants) {
            writeln!(prelude, "#define {name} {value}").expect("a string takes any text");
        }
        let index = *self.indices.entry((variant.source.name, prelude.clone())).or_insert(self.entries.len());
        if index == self.entries.len() {
            self.entries.push(Entry { variant, prelude, function: None });
        }
        Kernel { index, arguments: PhantomData }
    }

    pub fn len(&self) -> usize {
        self.entries.len()
    }

    /// Returns a kernel's name, with the values of those constants that tell it from the others of its source.
    pub fn label(&self, index: usize) -> String {
        let own = &self.entries[index].variant;
        let others =
            self.entries.iter().map(|entry| &entry.variant).filter(|other| other.source.name == own.source.name);
        let telling = own.constants.iter().filter(|pair| others.clone().any(|other| !other.constants.contains(pair)));
        telling.fold(own.source.name.into(), |label, (name, value)| format!("{label} {}={value}", name.to_lowercase()))
    }

    pub fn texts(&self) -> Vec<KernelText> {
        self.entries.iter().map(Entry::text).collect()
    }

    /// Compiles and loads those of these kernels that are not loaded yet, on all cores.
    pub fn load(&mut self, indices: impl Iterator<Item = usize>) -> io::Result<()> {
        let mut missing = Vec::from_iter(indices.filter(|&index| self.entries[index].function.is_none()));
        missing.sort_unstable();
        missing.dedup();
        if missing.is_empty() {
            return Ok(());
        }
        let sources = missing.iter().map(|&index| &self.entries[index]);
        let sources = Vec::from_iter(sources.map(|entry| (&entry.variant, entry.text())));
        let (context, gpu, compiler) = (&self.context, &self.gpu, self.gpu.compiler()?);
        let load = |(variant, text): (&Variant, KernelText)| {
            let load = |image: &[u8]| Function::load(context, image, text.name, variant.threads, variant.shared_bytes);
            text.load(compiler, &gpu.architecture(), &gpu.cache, load)
        };
        let functions = sources.into_par_iter().map(load).collect::<io::Result<Vec<_>>>()?;
        missing.into_iter().zip(functions).for_each(|(index, function)| self.entries[index].function = Some(function));
        Ok(())
    }

    pub fn function(&self, index: usize) -> &Function {
        self.entries[index].function.as_ref().expect("the kernel has been loaded")
    }
}
