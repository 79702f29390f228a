//! Writes the bash commands that start a plan's workers and its router.

use flowrig_router::routing::Policy;
use serde_json::json;

use super::Answer;
use crate::plan::milliseconds;
use crate::{Deployment, Engine, Group, Pool, Precision, Replica, Setup};

const WORKER_PORT: u16 = 8001;
const NIXL: &str = r#"{"kv_connector":"NixlConnector","kv_role":"kv_both"}"#;

/// Quotes the words, so that the line is safe to paste whatever the model is called.
fn shell(words: &[String]) -> String {
    let quoted = |word: &String| {
        let word = word.replace(char::is_control, " ");
        shlex::try_quote(&word).map(String::from).unwrap_or_default()
    };
    Vec::from_iter(words.iter().map(quoted)).join(" ")
}

#[derive(Default)]
pub(super) struct Flags(pub Vec<String>);

impl Flags {
    fn words(&mut self, words: &str) {
        self.0.extend(words.split(' ').map(String::from));
    }

    fn set(&mut self, name: &str, value: Option<impl ToString>) {
        self.0.extend(value.into_iter().flat_map(|value| [name.into(), value.to_string()]));
    }
}

struct FlagNames {
    tensor: &'static str,
    pipeline: &'static str,
    running: &'static str,
    step_tokens: &'static str,
    context: &'static str,
}

const VLLM: FlagNames = FlagNames {
    tensor: "--tensor-parallel-size",
    pipeline: "--pipeline-parallel-size",
    running: "--max-num-seqs",
    step_tokens: "--max-num-batched-tokens",
    context: "--max-model-len",
};
const SGLANG: FlagNames = FlagNames {
    tensor: "--tp-size",
    pipeline: "--pp-size",
    running: "--max-running-requests",
    step_tokens: "--chunked-prefill-size",
    context: "--context-length",
};
const TRTLLM: FlagNames = FlagNames {
    tensor: "--tp_size",
    pipeline: "--pp_size",
    running: "--max_batch_size",
    step_tokens: "--max_num_tokens",
    context: "--max_seq_len",
};

/// Returns what the names of a group's hosts start with.
pub(super) fn stem(deployment: &Deployment, pool: &Pool, role: Option<&str>) -> String {
    role.unwrap_or(if deployment.routes.is_empty() { "worker" } else { &pool.name }).into()
}

pub(super) fn router_flags(policy: Policy) -> Flags {
    let mut flags = Flags::default();
    match policy {
        Policy::DualMap { first_token_target } => {
            flags.set("--target-ttft-ms", Some(milliseconds(first_token_target.as_secs_f64())))
        }
        Policy::RoundRobin => flags.words("--policy round-robin"),
        Policy::LeastLoaded => flags.words("--policy least-loaded"),
    }
    flags
}

/// Returns comments on what a replica's ranks need, and what must go before its command to start them.
fn start_ranks(setup: &Setup) -> (Vec<String>, String) {
    let ranks = setup.devices();
    let per_node = setup.device.per_node;
    let nodes = ranks.div_ceil(per_node);
    if setup.engine != Engine::Flowrig || ranks == 1 {
        let note = (nodes > 1).then(|| format!("# A replica spans {nodes} nodes, so add the engine's flags for that."));
        return (Vec::from_iter(note), String::new());
    }
    let nccl = if setup.device.has_cuda() { " nvidia-nccl-cu12" } else { "" };
    let mut notes = vec![format!("# Its ranks need `pip install mpich{nccl}`. The Helm chart does not start ranks.")];
    if nodes == 1 {
        return (notes, String::new());
    }
    notes.push(format!("# A replica spans {nodes} nodes. On the first, set HOSTS to all their names, with commas."));
    (notes, format!(r#"mpiexec -disable-auto-cleanup -hosts "$HOSTS" -ppn {per_node} -n {ranks} "#))
}

impl Answer<'_> {
    /// Returns whether the engine can quantize the model as it loads it, or `None` if the checkpoint is served as it
    /// is.
    fn quantizes(&self, replica: &Replica) -> Option<bool> {
        let engine = replica.setup.engine;
        let weights = replica.setup.weights;
        let stored = Precision::stored(self.shape);
        let can = engine == Engine::Flowrig || engine != Engine::Trtllm && weights == Precision::Fp8;
        (weights != stored).then_some(can && stored == Precision::Bf16)
    }

    /// Returns a worker's flags, except for those that the Helm chart sets: the model, the address, the role and CUDA.
    pub(super) fn worker_flags(&self, replica: &Replica) -> Flags {
        let setup = &replica.setup;
        let mut flags = Flags::default();
        let names = match setup.engine {
            Engine::Vllm | Engine::Flowrig => VLLM,
            Engine::Sglang => SGLANG,
            Engine::Trtllm => TRTLLM,
        };
        flags.set("--revision", self.revision);
        flags.set(names.tensor, Some(setup.tensor_parallel).filter(|&size| size > 1));
        flags.set(names.pipeline, Some(setup.pipeline_parallel).filter(|&size| size > 1));
        flags.set("--quantization", Some(setup.weights).filter(|_| self.quantizes(replica) == Some(true)));
        flags.set(names.running, Some(setup.max_running));
        flags.set(names.step_tokens, Some(setup.step_tokens));
        // Engines refuse to start with a context that their cache cannot hold.
        let held = Some(replica.max_sequence_len()).filter(|&len| len < replica.max_model_len && len < 1 << 20);
        flags.set(names.context, held.or(self.max_model_len));
        let has_fp8_cache = setup.cache == Precision::Fp8;
        let expert_ranks = setup.expert_parallel.then_some(setup.tensor_parallel);
        match setup.engine {
            Engine::Vllm | Engine::Flowrig => {
                flags.0.extend(expert_ranks.map(|_| "--enable-expert-parallel".into()));
                flags.set("--kv-cache-dtype", has_fp8_cache.then_some("fp8"));
            }
            Engine::Sglang => {
                flags.set("--ep-size", expert_ranks);
                flags.set("--kv-cache-dtype", has_fp8_cache.then_some("fp8_e4m3"));
                flags.words("--enable-mixed-chunk");
            }
            Engine::Trtllm => flags.set("--ep_size", expert_ranks),
        }
        if setup.engine == Engine::Flowrig {
            flags.set("--threads", setup.device.threads);
            flags.set("--device", (!setup.device.is_cpu() && !setup.device.has_cuda()).then_some("gpu"));
        }
        flags
    }

    fn worker(&self, group: &Group, role: Option<&str>, stem: &str, is_alone: bool) -> Vec<String> {
        let setup = &group.replica.setup;
        let mut command = Flags::default();
        let hosts =
            if group.count > 1 { format!("each of {stem}-1 to {stem}-{}", group.count) } else { format!("{stem}-1") };
        let hosts = if is_alone { String::new() } else { format!("{hosts}, with ") };
        let mut lines = vec![format!("# On {hosts}{} x {}:", setup.devices(), setup.device.name)];
        if self.quantizes(&group.replica) == Some(false) {
            lines.push(format!("# Name a checkpoint of this model that is quantized to {}.", setup.weights));
        }
        let (notes, launcher) = start_ranks(setup);
        lines.extend(notes);
        match setup.engine {
            Engine::Vllm => command.words("vllm serve"),
            Engine::Sglang => command.words("python -m sglang.launch_server --model-path"),
            Engine::Trtllm => command.words("trtllm-serve"),
            Engine::Flowrig => command.words("flowrig serve"),
        }
        command.0.push(self.served_as.into());
        command.0.extend(self.worker_flags(&group.replica).0);
        match setup.engine {
            Engine::Vllm => command.set("--kv-transfer-config", role.map(|_| NIXL)),
            Engine::Sglang => command.set("--disaggregation-mode", role),
            Engine::Flowrig => {
                command.set("--device", setup.device.has_cuda().then_some("cuda"));
                command.set("--role", role);
            }
            Engine::Trtllm => {
                let cache = if setup.cache == Precision::Fp8 { "fp8" } else { "auto" };
                let mut options = json!({"enable_chunked_prefill": true, "kv_cache_config": {"dtype": cache}});
                role.into_iter().for_each(|_| options["cache_transceiver_config"] = json!({"backend": "DEFAULT"}));
                lines.push(format!("{} > options.yaml", shell(&["echo".into(), options.to_string()])));
                command.words("--extra_llm_api_options options.yaml");
            }
        }
        if !is_alone {
            command.words(&format!("--host 0.0.0.0 --port {WORKER_PORT}"));
        }
        lines.push(launcher + &shell(&command.0));
        lines
    }

    /// Returns the lines that start the cheapest deployment, or none if nothing meets the target.
    pub(super) fn commands(&self) -> Vec<String> {
        let Some(deployment) = self.plan.ranking.first().map(|best| &best.deployment) else { return Vec::new() };
        let is_alone = deployment.counts() == [1];
        let mut lines = Vec::new();
        let mut router = router_flags(deployment.policy);
        let mut urls = Vec::new();
        let split_engine = deployment.pools[0].prefill.as_ref().map(|group| group.replica.setup.engine);
        if split_engine == Some(Engine::Flowrig) {
            lines.push("# Give all of these the same FLOWRIG_CLUSTER_SECRET.".into());
        }
        for (pool, (role, group)) in deployment.pools.iter().flat_map(|pool| pool.roles().map(move |role| (pool, role)))
        {
            let stem = stem(deployment, pool, role);
            lines.extend(self.worker(group, role, &stem, is_alone));
            let numbers = if group.count > 1 { format!("{{1..{}}}", group.count) } else { "1".into() };
            let url = format!("http://{stem}-{numbers}:{WORKER_PORT}");
            urls.push(match split_engine {
                Some(Engine::Sglang) => format!("$(printf -- '--{stem} %s ' {url})"),
                _ if deployment.routes.is_empty() => url,
                _ => format!("{stem}={url}"),
            });
        }
        deployment.routes.iter().for_each(|route| router.set("--size-route", Some(route)));
        let flags = router.0.join(" ");
        let urls = urls.join(" ");
        let front = match split_engine {
            Some(Engine::Vllm) => {
                "# In front of them: a proxy for vLLM's NixlConnector. `flowrig route` splits only flowrig's.".into()
            }
            Some(Engine::Trtllm) => {
                "# In front of them: `trtllm-serve disaggregated`, with their addresses in its config.".into()
            }
            Some(Engine::Sglang) => format!("python -m sglang_router.launch_router --pd-disaggregation {urls}"),
            Some(Engine::Flowrig) | None => format!("flowrig route {flags} --worker {urls}"),
        };
        if !is_alone {
            lines.extend((!front.starts_with('#')).then(|| "# In front of them:".into()).into_iter().chain([front]));
        }
        if matches!(split_engine, Some(Engine::Vllm | Engine::Trtllm)) {
            lines.push("# With --no-split, the plan is one that `flowrig route` can serve.".into());
        }
        lines
    }
}
