//! Faults that are planted in small kernels are caught, and the kernels pass without them.

use std::collections::HashSet;

use flowrig_emulation::{directory, probe};

/// Each of `pipeline.cu`'s faults has what its description must say. For one, that depends on the order of the warps.
const FAULTS: [&str; 19] = [
    "race in shared memory",
    "race in shared memory",
    "race in shared memory",
    "comes before a copy to there",
    "race in shared memory",
    "shared memory",
    "shared memory or deadlock",
    "shared memory",
    "deadlock",
    "without fence_async_proxy",
    "out of the bounds of 8192 bytes of shared memory",
    "out of bounds: it is at 4624 of an allocation of 4624 bytes",
    "the index 16 is out of the bounds",
    "misaligned",
    "while others of its warp wait in",
    "store to global memory comes before await_earlier_kernels",
    "read of what another kernel writes comes before await_earlier_kernels",
    "without calling await_earlier_kernels",
    "waits in raise_registers",
];
/// Each launch runs its warps and CTAs in another order.
const LAUNCHES: &str = "kkkkkkkkkkkk";

fn with_macros(threads: usize, shared_bytes: usize, source: &str) -> String {
    let macros = [("THREADS", threads), ("SHARED_BYTES", shared_bytes), ("ARGUMENT_BYTES", 8), ("HOPPER", 1)];
    format!("{}#line 1\n{source}", macros.map(|(name, value)| format!("#define {name} {value}\n")).concat())
}

fn pipeline(fault: usize) -> Result<Vec<f32>, String> {
    let mut words = [vec![fault as u32; 4], vec![0x3F80_3F80; 1024], vec![0; 128]].concat();
    probe(&with_macros(256, 8192, include_str!("pipeline.cu")), 2, LAUNCHES, &mut words)?;
    Ok(words[4 + 1024..].iter().copied().map(f32::from_bits).collect())
}

/// Returns a kernel of one warp with this body, which sees `words`.
fn small_kernel(shared_bytes: usize, body: &str) -> String {
    let start = "#include \"primitives.cuh\"\nstruct Arguments { u32* words; };\nKERNEL(probe, 1) {";
    with_macros(32, shared_bytes, &format!("{start} u32* words = arguments.words; await_earlier_kernels(); {body} }}"))
}

#[test]
fn a_pipeline_is_right_without_a_fault_and_each_fault_is_caught() {
    let Some(_) = directory() else { return };
    assert_eq!(pipeline(0).unwrap(), [3.0 * 16.0 + 1.0 + 2.0 * 16.0; 128]);
    for (fault, expected) in (1..).zip(FAULTS) {
        let description = pipeline(fault).expect_err(&format!("the fault {fault} is missed"));
        let is_expected = expected.split(" or ").any(|expected| description.contains(expected));
        assert!(is_expected, "the fault {fault} is described as {description}");
        assert!(description.contains("probe.cu:") || description.contains("has ended"), "{description}");
    }
    for poisoned in [FAULTS.len() + 1, FAULTS.len() + 2] {
        assert!(pipeline(poisoned).unwrap().iter().all(|result| result.is_nan()), "the fault {poisoned} is missed");
    }
}

#[test]
fn ctas_and_lanes_run_in_several_orders() {
    let Some(_) = directory() else { return };
    let source = small_kernel(0, "words[1 + atomic_add(words, 1)] = cta_index() * 32 + thread_index();");
    let mut words = vec![0; 1 + 128 * LAUNCHES.len()];
    probe(&source, 4, LAUNCHES, &mut words).unwrap();
    let orders = HashSet::<_>::from_iter(words[1..].chunks(128));
    assert!(orders.contains(&Vec::from_iter(0..128)[..]) && orders.contains(&Vec::from_iter((0..128).rev())[..]));
    assert!(orders.len() > 3);
}

#[test]
fn a_cta_may_wait_for_others_only_if_all_are_resident() {
    let Some(_) = directory() else { return };
    let source = small_kernel(0, "atomic_add(words, 1); while (load_coherent(words) < 32 * cta_count()) {}");
    probe(&source, 3, "k", &mut [0]).unwrap();
    assert!(probe(&source, 4, "k", &mut [0]).unwrap_err().contains("deadlock"));
}

#[test]
fn too_much_shared_memory_is_refused() {
    let Some(_) = directory() else { return };
    assert!(probe(&small_kernel(228 << 10, ""), 1, "k", &mut [0]).unwrap_err().contains("too much shared memory"));
}

#[test]
fn a_missing_event_between_streams_is_caught_in_a_graph_too() {
    let Some(_) = directory() else { return };
    let counter = small_kernel(0, "if (thread_index() == 0) words[0] += 1;");
    let reader = small_kernel(0, "if (words[0] == 7) words[4] = 1;");
    let run = |source, script| {
        let mut words = [0; 8];
        probe(source, 1, script, &mut words).map(|()| words[0])
    };
    assert_eq!(run(&counter, "kr 1wkr 0wk"), Ok(3));
    assert_eq!(run(&counter, "[kr 1wkr 0wk]"), Ok(6));
    assert_eq!(run(&reader, "[r 1wkr 0kw z]"), Ok(0));
    for (source, script, expected) in [
        (&counter, "rk 1wkr 0w", "between this read and another stream's store"),
        (&counter, "[rk 1wkr 0w]", "between this read and another stream's store"),
        (&reader, "[r 1wkr 0k zw]", "between a copy and another stream's read"),
        (&counter, "[r 1wk 0]", "before it has waited for all of its streams"),
        (&counter, "1r 0[wk]", "crosses the border of a capture"),
    ] {
        let description = run(source, script).expect_err(script);
        assert!(description.contains(expected), "{script} is described as {description}");
    }
}
