//! Honours the variables that hide GPUs from CUDA and ROCm. Vulkan ignores them, but people who share a host rely on
//! them.

/// These are the variables of each vendor, by its PCI id. The first of them that is set counts.
const VARIABLES: [(u32, &[&str]); 2] = [
    (0x10DE, &["CUDA_VISIBLE_DEVICES"]),
    (0x1002, &["ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"]),
];

/// Returns the indices that `list` names among `count` GPUs. As in CUDA, the list ends at the first invalid entry.
fn listed(list: &str, count: usize) -> Vec<usize> {
    let entries = Vec::from_iter(list.split(',').map(str::trim));
    // wgpu reports no UUIDs. But a container that is given GPUs by their UUIDs sees only those.
    if entries.len() == count && entries.iter().all(|entry| entry.starts_with("GPU-")) {
        return (0..count).collect();
    }
    entries.into_iter().map_while(|entry| entry.parse().ok().filter(|&index| index < count)).collect()
}

/// Returns the visible adapters, and the variable that has hidden any others. GPUs are numbered in the order of their
/// bus.
pub(crate) fn filter(mut all: Vec<wgpu::Adapter>) -> (Vec<wgpu::Adapter>, Option<&'static str>) {
    let maker = |adapter: &wgpu::Adapter| (adapter.get_info().backend as u8, adapter.get_info().vendor);
    all.sort_by_key(|adapter| (maker(adapter), adapter.get_info().device_pci_bus_id));
    let mut visible = Vec::new();
    let mut hidden_by = None;
    for alike in all.chunk_by(|a, b| maker(a) == maker(b)) {
        let mut names =
            VARIABLES.into_iter().filter(|&(vendor, _)| vendor == maker(&alike[0]).1).flat_map(|(_, names)| names);
        let (name, list) = names.find_map(|&name| Some((name, std::env::var(name).ok()?))).unzip();
        let indices = list.map_or_else(|| (0..alike.len()).collect(), |list| listed(&list, alike.len()));
        hidden_by = hidden_by.or(name.filter(|_| indices.len() < alike.len()));
        visible.extend(indices.into_iter().map(|index| alike[index].clone()));
    }
    (visible, hidden_by)
}

#[test]
fn a_list_names_gpus_as_for_cuda() {
    let cases: [(_, &[usize]); 6] =
        [("", &[]), ("-1", &[]), ("1, 0", &[1, 0]), ("1,2,0", &[1]), ("GPU-a,GPU-b", &[0, 1]), ("GPU-a", &[])];
    cases.into_iter().for_each(|(list, indices)| assert_eq!(listed(list, 2), indices, "{list}"));
}
