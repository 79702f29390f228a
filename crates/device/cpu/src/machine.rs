//! Finds out which instruction set, how many threads and how much memory this process may use.

use sysinfo::{MemoryRefreshKind, ProcessRefreshKind, ProcessesToUpdate, RefreshKind, System};

use crate::Isa;

pub const ISA_VARIABLE: &str = "FLOWRIG_ISA";

#[derive(Debug, thiserror::Error)]
#[error("{ISA_VARIABLE} is {asked:?}, which this CPU does not offer; unset it, or use one of: {offered}")]
pub struct UnknownIsa {
    asked: String,
    offered: String,
}

/// Returns the fastest instruction set of this CPU, unless the environment names another.
pub fn isa() -> Result<Isa, UnknownIsa> {
    choose_isa(&asked_isa())
}

/// Says why a matrix unit of this CPU is not used, unless that is the environment's choice.
pub(crate) fn unused_unit() -> Option<&'static str> {
    asked_isa().is_empty().then(Isa::unused_unit)?
}

fn asked_isa() -> String {
    std::env::var_os(ISA_VARIABLE).unwrap_or_default().to_string_lossy().into()
}

fn choose_isa(asked: &str) -> Result<Isa, UnknownIsa> {
    let is_asked = |isa: &Isa| isa.name().eq_ignore_ascii_case(asked);
    // Whoever names vectors may be avoiding a faulty matrix unit, so that must not even be tried.
    if let Some(vectors) = Isa::vectors().into_iter().find(is_asked) {
        return Ok(vectors);
    }
    let available = Isa::available();
    let chosen = available.iter().find(|isa| asked.is_empty() || is_asked(isa));
    chosen.copied().ok_or_else(|| UnknownIsa {
        asked: asked.into(),
        offered: available.iter().map(|isa| isa.name()).collect::<Vec<_>>().join(", "),
    })
}

/// Returns one thread for each physical core, within the affinity mask and the CPU quota. Two on one core would only
/// compete for its vector units.
pub fn threads() -> usize {
    let allowed = std::thread::available_parallelism().map_or(1, usize::from);
    flowrig_kernels::allowed_cores().unwrap_or_else(num_cpus::get_physical).clamp(1, allowed)
}

/// Returns the bytes that can still be taken without swapping or passing the container's limit.
pub fn available_memory() -> usize {
    let mut system = System::new_with_specifics(RefreshKind::nothing().with_memory(MemoryRefreshKind::everything()));
    let limits = sysinfo::get_current_pid().ok().and_then(|pid| {
        system.refresh_processes_specifics(ProcessesToUpdate::Some(&[pid]), false, ProcessRefreshKind::nothing());
        system.process(pid)?.cgroup_limits()
    });
    // A cgroup's free memory leaves out its page cache, which the kernel gives back on demand.
    let in_cgroup = limits.or_else(|| system.cgroup_limits()).map(|limit| limit.total_memory.saturating_sub(limit.rss));
    usize::try_from(system.available_memory().min(in_cgroup.unwrap_or(u64::MAX))).unwrap_or(usize::MAX)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_instruction_set_is_chosen_by_name_or_refused_with_the_alternatives() {
        assert_eq!(choose_isa("").unwrap().name(), Isa::available()[0].name());
        assert_eq!(choose_isa("Portable").unwrap().name(), "portable");
        let message = choose_isa("sse9").unwrap_err().to_string();
        assert!(message.contains("\"sse9\"") && message.ends_with("portable"), "{message}");
    }
}
