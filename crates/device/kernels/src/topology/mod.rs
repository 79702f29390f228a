//! Finds the cores that this process may use, their caches and their NUMA nodes, and pins threads and memory to them.

mod seating;

use std::collections::BTreeSet;
use std::path::Path;

pub(crate) use seating::{Seat, Seating};

/// The size of the L2 cache that is assumed if the system does not report one.
const USUAL_CACHE_BYTES: usize = 1 << 20;

/// A physical core, with those of its hardware threads that are allowed.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Core {
    pub node: usize,
    /// This is the lowest CPU that shares its L3 cache.
    pub cache: usize,
    pub cpus: Vec<usize>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Topology {
    /// The allowed cores, sorted by node and cache. The list is empty if the system does not report them.
    pub cores: Vec<Core>,
    /// The smallest share of an L2 cache that any of the cores has.
    pub cache_bytes: usize,
}

impl Topology {
    pub fn detect() -> Self {
        Self::read(Path::new("/sys/devices/system/cpu"), &system::allowed_cpus())
    }

    fn read(root: &Path, allowed: &[usize]) -> Self {
        let folder = |cpu: &usize| root.join(format!("cpu{cpu}"));
        let siblings = |cpu: &usize| read_list(&folder(cpu).join("topology/thread_siblings_list"));
        let core = |cpu: &usize| {
            let mut names = folder(cpu).read_dir().ok()?.flatten().map(|entry| entry.file_name());
            let node = names.find_map(|name| name.to_str()?.strip_prefix("node")?.parse().ok()).unwrap_or(0);
            let cache = read_list(&folder(cpu).join("cache/index3/shared_cpu_list")).map_or(0, |cpus| cpus[0]);
            Some(Core { node, cache, cpus: siblings(cpu)?.into_iter().filter(|cpu| allowed.contains(cpu)).collect() })
        };
        let cache_bytes = |cpu: &usize| {
            let cache = folder(cpu).join("cache/index2");
            let kibibytes: usize = read_line(&cache.join("size"))?.strip_suffix('K')?.parse().ok()?;
            let cores = read_list(&cache.join("shared_cpu_list"))?.len().div_ceil(siblings(cpu)?.len());
            Some(kibibytes * 1024 / cores).filter(|&bytes| bytes > 0)
        };
        Self {
            cores: Vec::from_iter(allowed.iter().map(core).collect::<Option<BTreeSet<_>>>().unwrap_or_default()),
            cache_bytes: allowed.iter().filter_map(cache_bytes).min().unwrap_or(USUAL_CACHE_BYTES),
        }
    }
}

/// Returns the number of physical cores that this thread may use, if the system reports them.
pub fn allowed_cores() -> Option<usize> {
    Some(Topology::detect().cores.len()).filter(|&cores| cores > 0)
}

/// One of `count` equal shares of the allowed cores, for ranks on one host that are all allowed the same ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CoreShare {
    pub index: usize,
    pub count: usize,
}

impl CoreShare {
    pub const ALL: Self = Self { index: 0, count: 1 };

    /// Returns this share's cores, which are adjacent and so mostly on one node. With too few cores it is empty.
    pub(crate) fn of(self, cores: &[Core]) -> &[Core] {
        &cores[self.index * (cores.len() / self.count)..][..cores.len() / self.count]
    }
}

fn read_line(path: &Path) -> Option<String> {
    Some(std::fs::read_to_string(path).ok()?.trim().into())
}

/// Reads a file that lists CPUs in the form `0-3,8`.
fn read_list(path: &Path) -> Option<Vec<usize>> {
    let range = |text: &str| {
        let (first, last) = text.split_once('-').unwrap_or((text, text));
        Some(Vec::from_iter(first.parse().ok()?..=last.parse().ok()?)).filter(|cpus| !cpus.is_empty())
    };
    Some(read_line(path)?.split(',').map(range).collect::<Option<Vec<_>>>()?.concat())
}

pub use system::allowed_cpus;
pub(crate) use system::place;

/// Pinning and placing only help speed, so errors are ignored: a container may forbid both.
#[cfg(target_os = "linux")]
mod system {
    const MAX_CPUS: usize = libc::CPU_SETSIZE as usize;

    pub fn allowed_cpus() -> Vec<usize> {
        // SAFETY: All zeros are a valid empty set, the call is given the set's size, and each index is within it.
        unsafe {
            let mut set = std::mem::zeroed();
            libc::sched_getaffinity(0, size_of::<libc::cpu_set_t>(), &mut set);
            (0..MAX_CPUS).filter(|&cpu| libc::CPU_ISSET(cpu, &set)).collect()
        }
    }

    /// Restricts the calling thread to these CPUs.
    pub fn pin(cpus: &[usize]) {
        // SAFETY: All zeros are a valid empty set, the call is given the set's size, and each index is within it.
        unsafe {
            let mut set = std::mem::zeroed();
            cpus.iter().filter(|&&cpu| cpu < MAX_CPUS).for_each(|&cpu| libc::CPU_SET(cpu, &mut set));
            libc::sched_setaffinity(0, size_of::<libc::cpu_set_t>(), &set);
        }
    }

    /// Asks the kernel to interleave the pages at these addresses over `nodes` when they are first touched.
    pub fn place(addresses: std::ops::Range<usize>, nodes: &[usize]) {
        const BITS: usize = libc::c_ulong::BITS as usize;
        let mut mask: Vec<libc::c_ulong> = vec![0; nodes.iter().max().map_or(0, |node| node / BITS + 1)];
        nodes.iter().for_each(|node| mask[node / BITS] |= 1 << (node % BITS));
        // Unlike binding, interleaving falls back to other nodes when one is full.
        let (policy, bits) = (libc::MPOL_INTERLEAVE, mask.len() * BITS + 1);
        // SAFETY: `mbind` changes no memory contents. It reads `bits - 1` bits, which is exactly the mask.
        unsafe { libc::syscall(libc::SYS_mbind, addresses.start, addresses.len(), policy, mask.as_ptr(), bits, 0) };
    }
}

#[cfg(not(target_os = "linux"))]
mod system {
    pub fn allowed_cpus() -> Vec<usize> {
        Vec::new()
    }

    pub fn pin(_: &[usize]) {}

    pub fn place(_: std::ops::Range<usize>, _: &[usize]) {}
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Makes up a machine with eight cores of two threads, whose numbers alternate between two nodes. Each node has two
    /// L3 caches, and all cores share one L2 cache.
    pub fn two_sockets() -> tempfile::TempDir {
        let root = tempfile::tempdir().unwrap();
        for cpu in 0..16 {
            let core = cpu % 8;
            let write = |name: &str, text: &str| {
                let path = root.path().join(format!("cpu{cpu}/{name}"));
                std::fs::create_dir_all(path.parent().unwrap()).unwrap();
                std::fs::write(path, format!("{text}\n")).unwrap();
            };
            write("topology/thread_siblings_list", &format!("{core},{}", core + 8));
            write("cache/index2/size", "4096K");
            write("cache/index2/shared_cpu_list", "0-15");
            write("cache/index3/shared_cpu_list", &[0, 2, 8, 10].map(|own| (own + (core & 5)).to_string()).join(","));
            write(&format!("node{}/cpulist", core % 2), "");
        }
        root
    }

    #[test]
    fn cores_are_listed_once_by_node_with_their_allowed_threads() {
        let root = two_sockets();
        let Topology { cores, cache_bytes } = Topology::read(root.path(), &[0, 1, 6, 8, 9]);
        assert_eq!([0, 1].map(|index| CoreShare { index, count: 2 }.of(&cores)), [&cores[..1], &cores[1..2]]);
        assert_eq!(CoreShare { index: 3, count: 4 }.of(&cores), []);
        let cores = Vec::from_iter(cores.into_iter().map(|core| (core.node, core.cache, core.cpus)));
        assert_eq!((cores, cache_bytes), (vec![(0, 0, vec![0, 8]), (0, 4, vec![6]), (1, 1, vec![1, 9])], 512 << 10));
        assert_eq!(Topology::read(root.path(), &[99]), Topology { cores: Vec::new(), cache_bytes: USUAL_CACHE_BYTES });
    }

    #[test]
    #[cfg(target_os = "linux")]
    fn a_pinned_thread_is_allowed_only_its_core() {
        let last = system::allowed_cpus().pop().unwrap();
        let pinned = std::thread::spawn(move || (system::pin(&[last]), system::allowed_cpus()).1);
        assert_eq!(pinned.join().unwrap(), [last]);
    }
}
