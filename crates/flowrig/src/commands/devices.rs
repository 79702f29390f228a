//! `flowrig devices`

use std::io::Write;

use anyhow::Result;
use flowrig_cpu::machine;
use flowrig_gpu::{Adapter, NoAdapter};
use serde_json::{Value, json};

use crate::load::is_automatic;
use crate::sizes::show_bytes;

pub fn describe(adapter: &Adapter) -> Value {
    json!({
        "name": adapter.name(), "kind": adapter.kind().name(), "api": adapter.api(), "driver": adapter.driver(),
        "features": adapter.features.names(), "max_binding_bytes": adapter.max_buffer_bytes,
    })
}

pub fn run(is_json: bool) -> Result<()> {
    let (adapters, reason) = match Adapter::all(None) {
        Err(reason @ (NoAdapter::NoDriver | NoAdapter::Hidden(_))) => (Vec::new(), Some(reason)),
        found => (found?, None),
    };
    let (kernels, threads, memory, mut out) =
        (machine::isa()?.name(), machine::threads(), machine::available_memory(), std::io::stdout());
    if is_json {
        let cpu = json!({"kernels": kernels, "threads": threads, "available_memory_bytes": memory});
        return Ok(writeln!(out, "{:#}", json!({"cpu": cpu, "gpus": Vec::from_iter(adapters.iter().map(describe))}))?);
    }
    writeln!(out, "cpu    {kernels} kernels, {threads} threads, {} of memory available", show_bytes(memory))?;
    for (index, adapter) in adapters.iter().enumerate() {
        writeln!(out, "gpu:{index:<2} {adapter}")?;
        let taken = if is_automatic(adapter) { "may take it" } else { "leaves it out" };
        let (kind, driver, binding) = (adapter.kind().name(), adapter.driver(), show_bytes(adapter.max_buffer_bytes));
        writeln!(out, "       {kind}, so --device auto {taken}; driver {driver}; bindings of up to {binding}")?;
    }
    if let Some(reason) = reason {
        writeln!(out, "gpu    {reason}")?;
    }
    Ok(())
}
