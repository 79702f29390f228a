//! What becomes of each flag of `vllm serve` 0.36, and of a few that older versions had.
//!
//! A flag that clap declares is implemented, and is never looked up here. Of the others, one may be listed as
//! `NoEffect` only if ignoring it changes no reply and leaves nothing less protected than the operator asked for.

use self::Verdict::{NoEffect, Only, Refused, Without};

#[derive(Clone, Copy)]
pub enum Verdict {
    /// The flag is logged.
    NoEffect,
    /// The flag is logged if it has one of these values, and is otherwise refused for this reason.
    Only(&'static [&'static str], &'static str),
    /// The flag is logged if its JSON object sets none of these keys, and is otherwise refused for this reason.
    Without(&'static [&'static str], &'static str),
    /// The flag is refused for this reason, unless it is a switch that is turned off.
    Refused(&'static str),
}

/// A row lists its flags with spaces between them. After a name, `=` stands for one value, `*` for several, and `{}`
/// for a JSON object. A bare name is a switch.
#[rustfmt::skip]
pub const TABLE: &[(&str, Verdict)] = &[
    // flowrig chooses its own kernels, and has no PyTorch to compile or to trust.
    ("enforce-eager compilation-config{} optimization-level{} performance-mode= cudagraph-capture-sizes* \
      max-cudagraph-capture-size= kernel-config{} ir-op-priority{} enable-flashinfer-autotune monokernel \
      attention-backend= moe-backend= linear-backend= sparse-indexer-topk-backend= mamba-backend= \
      mamba-ssu-algorithm= mamba-prefill-backend= gdn-prefill-backend= kda-prefill-backend= kda-decode-backend= \
      use-replayssm replayssm-buffer-len= disable-cascade-attn guided-decoding-backend= engram-config{} \
      enable-flash-late-interaction enable-cumem-allocator trust-remote-code code-revision= \
      allow-deprecated-quantization fail-on-environ-validation", NoEffect),
    // These say how the same weights are read.
    ("safetensors-load-strategy= safetensors-prefetch-num-threads= safetensors-prefetch-block-size= \
      use-tqdm-on-load release-weight-page-cache pt-load-map-location= shuffle-safetensors-files \
      max-parallel-loading-workers= model-loader-extra-config{} enable-ep-weight-filter", NoEffect),
    // A request gives the same bits under any schedule and in any state of the cache.
    ("async-scheduling async-scheduling-depth= enable-chunked-prefill disable-chunked-mm-input stream-interval= \
      max-num-scheduled-tokens= long-prefill-token-threshold= long-prefill-token-threshold-adaptive \
      pp-microbatch-min-tokens= scheduler-reserve-full-isl watermark= prefill-schedule-interval= \
      enable-prefill-hold prefill-hold-ttft-weight= prefill-hold-max-wait= cache-aware-admission-window= \
      cache-aware-admission-threshold= max-num-inflight-kv-loads= max-async-kv-loads-per-step= \
      disable-hybrid-kv-cache-manager enable-extensible-kv-cache prefix-caching-hash-algo= \
      prefix-cache-retention-interval= prefix-match-unit= kv-sharing-fast-prefill swa-bounded-replay \
      mamba-block-size= mamba-cache-mode= enable-mamba-shared-prefix-checkpoint swap-space=", NoEffect),
    // These divide the same work among the same ranks and processes in another way.
    ("distributed-executor-backend= disable-custom-all-reduce all2all-backend= all2all-timeout-seconds= \
      cpu-distributed-timeout-seconds= master-addr= master-port= decode-context-parallel-size= dcp-comm-backend= \
      dcp-q-replicate dcp-kv-cache-interleave-size= cp-kv-cache-interleave-size= enable-hc-sp \
      enable-batch-sharded-sampling enable-dbo ubatch-size= dbo-decode-token-threshold= dbo-schedule= \
      dbo-prefill-token-threshold= enable-shm-tensor-arena enable-eplb eplb-config{} expert-placement-strategy= \
      data-parallel-backend= data-parallel-rpc-port= data-parallel-coordinator-startup-timeout-seconds= \
      dp-sync-interval= disable-nccl-for-dp-synchronization numa-bind numa-bind-nodes* numa-bind-cpus* \
      api-server-count= renderer-num-workers= watchdog-config{} endpoint-plugin-stop-timeout=", NoEffect),
    // These tune the work on images, or concern videos, which a request may not have.
    ("mm-processor-cache-gb= mm-processor-cache-type= mm-hasher-algorithm= mm-shm-cache-max-object-size-mb= \
      mm-shm-cache-buffer-name= mm-encoder-tp-mode= mm-encoder-attn-backend= skip-mm-profiling mm-tensor-ipc= \
      mm-processor-device= mm-ipc-gpu-memory-gb= mm-device-do-normalize encoder-cache-size= video-pruning-rate= \
      video-pruning-method=", NoEffect),
    // These concern vLLM's own logs, metrics and documentation pages.
    ("disable-log-stats aggregate-engine-logging enable-log-requests enable-log-outputs enable-log-deltas \
      max-log-len= log-error-stack log-level= logging-config{} uvicorn-log-level= disable-uvicorn-access-log \
      disable-access-log-for-endpoints= enable-logging-iteration-details show-hidden-metrics-for-version= \
      kv-cache-metrics kv-cache-metrics-sample= custom-histogram-buckets{} cudagraph-metrics enable-mfu-metrics \
      enable-layerwise-nvtx-tracing ray-workers-use-nsight jit-monitor-mode= jit-monitor-verbose \
      disable-log-requests disable-fastapi-docs enable-offline-docs", NoEffect),
    // These are always on. The parser that a plugin would add must be built in, or its name is refused.
    ("enable-prompt-tokens-details enable-tokenizer-info-endpoint tool-parser-plugin= tool-call-parser-plugin= \
      reasoning-parser-plugin= trust-request-mm-kwargs", NoEffect),
    // These only tune a feature that is itself refused.
    ("max-loras= max-lora-rank= max-expert-lora-rank= lora-split-k-reduction= lora-dtype= max-cpu-loras= \
      enable-tower-connector-lora fully-sharded-loras lora-target-modules* enable-lora-embedding-modules \
      specialize-active-lora enable-mixed-moe-lora-format enable-moe-shared-loras max-lora-cls-labels= \
      sleep-mode-backend= sleep-mode-offload-cudagraph sleep-preserve-parameter-names* enable-nccl-comm-suspend \
      offload-backend= cpu-offload-params* offload-num-in-group= offload-prefetch-step= offload-params* \
      kv-offloading-backend= mamba-cache-philox-rounds= elastic-ep-max-dp-size= fault-tolerance-config{} \
      data-parallel-supervisor-port= dp-supervisor-probe-interval-s= dp-supervisor-probe-timeout-s= \
      dp-supervisor-probe-failure-threshold= cohere-format= cohere-is-reasoning-model", NoEffect),

    // The model and its files.
    ("skip-tokenizer-init", Refused("a tokenizer is always read; /v1/completions takes token ids without this flag")),
    ("tokenizer-mode=", Only(&["auto", "hf", "slow", "mistral", "deepseek_v32"],
     "that mode writes prompts with vLLM's own code; give the model's format as --chat-template")),
    ("config-format=", Only(&["auto", "hf"],
     "only config.json is read; serve the model in Hugging Face's format, which Mistral's repositories often hold")),
    ("hf-config-path=", Refused("the config is the model's own; change its fields with --hf-overrides")),
    ("ignore-patterns*", Refused("the model's index says which files are read; serve a folder without the others")),
    ("model-impl=", Only(&["auto", "vllm"], "models run only in flowrig's own code; see docs/models.md for them")),
    ("model-class-overrides{} io-processor-plugin= worker-cls= worker-extension-cls= scheduler-cls= \
      additional-config{}",
     Refused("flowrig runs no Python classes or platform plugins; leave it out to use what is built in")),
    ("diffusion-config{}", Refused("diffusion models are not supported; see docs/models.md for those that are")),
    ("disable-sliding-window", Refused("a model keeps its window; set --max-model-len to the window's length")),
    ("attention-config{}", Without(&["use_non_causal"],
     "the model's config decides whether attention is causal; leave the key out")),
    ("enable-lora lora-modules* default-mm-loras{}",
     Refused("LoRA adapters are not supported; merge the adapter into the model")),
    ("enable-sleep-mode checkpoint-prepare-on-startup weight-transfer-config{} model-share-config{}",
     Refused("weights are loaded once, from files; restart the server to free or to replace them")),

    // Number formats and memory.
    ("quantization-config{}", Refused("layers have no formats of their own at load; use -q, or flowrig quantize")),
    ("kv-cache-dtype-skip-layers*", Refused("all layers have one format of cache; choose it with --kv-cache-dtype")),
    ("mamba-cache-dtype= mamba-ssm-cache-dtype=", Only(&["auto", "float32"], "recurrent states are kept in float32")),
    ("enable-mamba-cache-stochastic-rounding", Refused("recurrent states are kept in float32; leave it out")),
    ("mm-encoder-attn-dtype= mm-encoder-fp8-scale-path= mm-encoder-fp8-scale-save-path= \
      mm-encoder-fp8-scale-save-margin= mm-encoder-fp8-scale-save-every-wrap",
     Refused("the image encoder has no attention in fp8; leave it out")),
    ("cpu-offload-gb= offload-group-size=", Only(&["0"],
     "weights are not offloaded; shrink them with -q, or spread them with --tensor-parallel-size")),
    ("kv-offloading-size=", Refused("the KV cache is not offloaded; fit more with --kv-cache-dtype")),
    ("num-gpu-blocks-override=", Refused("the cache is sized in bytes; use --kv-cache-memory-bytes")),
    ("max-num-active-seqs=", Refused("there is one limit on running requests; use --max-num-seqs")),
    ("max-num-queued-tokens=", Refused("the queue counts requests; use --max-num-queued-reqs")),

    // Sampling, prompts and replies.
    ("logits-processors* masked-token-ids*",
     Refused("the server does not edit logits; send `logit_bias` or a constraint with each request")),
    ("logprobs-mode=", Only(&["raw_logprobs"], "logprobs are the model's own, before any sampling setting")),
    ("use-fp64-gumbel", Refused("the sampler has one source of noise; leave it out")),
    ("watermark-config{}", Refused("text is not watermarked; leave it out to serve plain samples")),
    ("spec-method= spec-model= spec-tokens=",
     Refused("write it as --speculative-config.method, .model or .num_speculative_tokens")),
    ("structured-outputs-config{}",
     Without(&["disable_any_whitespace", "disable_additional_properties", "enable_in_reasoning", "reasoning_parser"],
     "constraints have no such setting; say it in the request's schema, or use --reasoning-parser")),
    ("reasoning-config{}", Without(&["reasoning_parser", "reasoning_start_str", "reasoning_end_str"],
     "the marks of a thought come with its format; use --reasoning-parser")),
    ("reasoning-effort-map{}", Refused("efforts are not renamed; send those that the template knows")),
    ("anthropic-disabled-thinking-effort=", Only(&["auto"], "the effort of a request is not replaced")),
    ("tool-strict-level=", Only(&["auto"], "the request decides; give its tools `strict`, or require a call")),
    ("exclude-tools-when-tool-choice-none", Refused("a request decides what its prompt has; send it without `tools`")),
    ("tool-server=", Refused("the server runs no tools; declare them as functions, and run them in the client")),
    ("response-role=", Only(&["assistant"], "replies are the assistant's")),
    ("trust-request-chat-template", Refused("a request cannot bring a template; use --chat-template")),
    ("no-enable-tokenizer-info-endpoint", Refused("/tokenizer_info is always served; block it at a proxy")),
    ("no-trust-request-mm-kwargs", Refused("a request may always set `mm_processor_kwargs`; remove them at a proxy")),
    ("media-io-kwargs{}", Without(&["image"], "images are decoded in one way; convert them in the client")),
    ("interleave-mm-strings", Refused("the template places the images; use --chat-template-content-format openai")),
    ("enable-prompt-embeds enable-mm-embeds enable-prompt-token-ids mm-tensor-refs-config{}",
     Refused("prompts cannot come in that form; send text and images, or token ids to /v1/completions")),
    ("enable-return-routed-experts return-sampling-mask enable-trace-replay aux-output-config{}",
     Refused("replies do not have those outputs; ask for `logprobs`, or use --record-expert-counts")),
    ("enable-force-include-usage", Refused("a stream has usage when it asks; send `stream_options.include_usage`")),
    ("enable-per-request-metrics enable-server-load-tracking", Refused("timings and load are only in /metrics")),
    ("per-request-spec-decode-metrics=", Only(&["none"], "acceptance rates are only in /metrics")),
    ("fingerprint-mode=", Only(&["full"], "`system_fingerprint` always identifies the weights and the arithmetic")),
    ("fingerprint-value=", Refused("`system_fingerprint` cannot be set; tell servers apart by --served-model-name")),

    // The server.
    ("ssl-ciphers=", Refused("the cipher suites are fixed, and all are AEAD with forward secrecy; leave it out")),
    ("enable-ssl-refresh", Refused("certificates are read only at the start; restart the server to renew them")),
    ("h11-max-incomplete-event-size= h11-max-header-count= max-tokenize-tokens=",
     Refused("the limits on a request's size are fixed; set tighter ones at a proxy")),
    ("middleware=", Refused("flowrig runs no Python middleware; use --api-key, or a proxy")),
    ("enable-request-id-headers", NoEffect),
    ("otlp-traces-endpoint= collect-detailed-traces*", Refused("traces are not implemented yet; scrape /metrics")),
    ("profiler-config{}", Refused("there are no routes for profiling; use flowrig bench")),
    ("dry-run", Refused("only serve and run-batch have it")),
    ("sse-keep-alive-interval=", Only(&["0"], "it is not implemented; raise the proxy's timeout for reads")),
    ("uds= grpc grpc-port=", Refused("the server speaks only HTTP over TCP; use --host and --port")),
    ("tokens-only enable-scale-out", Refused("those routes are missing; send token ids to /v1/completions")),

    // Several hosts and several servers.
    ("device-ids=", Refused("choose GPUs with CUDA_VISIBLE_DEVICES or --device")),
    ("nnodes=", Only(&["1"], "ranks on several hosts are started by mpiexec; see docs/ranks.md")),
    ("node-rank=", Only(&["0"], "ranks on several hosts are started by mpiexec; see docs/ranks.md")),
    ("headless headless-client-handshake-address=",
     Refused("a process without an API is a rank; start the ranks with mpiexec, as in docs/ranks.md")),
    ("prefill-context-parallel-size=", Only(&["1"], "a prompt is not divided among ranks; use --tensor-parallel-size")),
    ("data-parallel-rank= data-parallel-start-rank= data-parallel-size-local= data-parallel-address= \
      data-parallel-hybrid-lb data-parallel-external-lb data-parallel-multi-port-external-lb enable-elastic-ep \
      enable-fault-tolerance",
     Refused("replicas do not coordinate; start a server on each host, and put flowrig route in front")),
    ("kv-transfer-config{}", Refused("KV connectors are not supported; use --role behind flowrig route")),
    ("kv-events-config{} ec-events-config{}", Refused("cache events are not published; flowrig route needs none")),
    ("mm-encoder-only ec-transfer-config{} ec-manager-config{}",
     Refused("the image encoder runs beside its language model; serve the whole model")),
];

/// These implemented flags take fewer values than vLLM's. The advice follows clap's error about another value.
pub const ADVICE: &[(&str, &str)] = &[
    ("tool-call-parser", "no other format of calls can be read; without the flag, such calls stay in the text"),
    ("reasoning-parser", "no other format of thoughts can be read; with `none`, they stay in the text"),
    ("load-format", "only safetensors in Hugging Face's layout and GGUF are read; leave it out if the model has them"),
    ("quantization", "no other method is implemented; leave it out to serve the files as they are"),
    ("kv-cache-dtype", "the cache has no other format; int8 and int4 are the small ones"),
];

/// These are vLLM's other names for flags, each with the name that it stands for.
pub const ALIASES: &[(&str, &str)] = &[
    ("--device-memory-utilization", "gpu-memory-utilization"),
    ("-O", "optimization-level"),
    ("-ac", "attention-config"),
    ("-asc", "api-server-count"),
    ("-cc", "compilation-config"),
    ("--cc", "compilation-config"),
    ("-dc", "diffusion-config"),
    ("-dcp", "decode-context-parallel-size"),
    ("-dp", "data-parallel-size"),
    ("-dpa", "data-parallel-address"),
    ("-dpb", "data-parallel-backend"),
    ("-dpe", "data-parallel-external-lb"),
    ("-dph", "data-parallel-hybrid-lb"),
    ("-dpl", "data-parallel-size-local"),
    ("-dpm", "data-parallel-multi-port-external-lb"),
    ("-dpn", "data-parallel-rank"),
    ("-dpp", "data-parallel-rpc-port"),
    ("-dpr", "data-parallel-start-rank"),
    ("-ep", "enable-expert-parallel"),
    ("-n", "nnodes"),
    ("-pcp", "prefill-context-parallel-size"),
    ("-pp", "pipeline-parallel-size"),
    ("-r", "node-rank"),
    ("-sc", "speculative-config"),
    ("-tp", "tensor-parallel-size"),
];
