#!/usr/bin/env python3
"""Runs lm-eval, guidellm and promtool, which must be on the path, against a served model.

check_ecosystem.py FLOWRIG_BINARY [FLAGS FOR `flowrig serve`]

lm-eval needs its `api` and `hf` extras, since it also scores the same texts with Transformers.
"""

import json
import subprocess
import tempfile
from pathlib import Path

from serving import MODEL, Server, arguments, run_checks, serve

# The mean difference in nats a token that the checkpoint's own precision may have from float32.
TOLERANCE = 0.02
TASK = """
task: continuations
dataset_path: json
dataset_kwargs: {{data_files: {{test: {data}}}}}
test_split: test
output_type: multiple_choice
doc_to_text: start
doc_to_choice: endings
doc_to_target: 0
metric_list: [{{metric: acc}}]
"""
ENDING_WORDS = 6


def write_task(folder: Path) -> None:
    """Writes an lm-eval task of passages from the licence, each with its true ending and two wrong ones."""
    words = (Path(__file__).resolve().parent.parent / "LICENSE").read_text().split()
    with (folder / "data.jsonl").open("w") as file:
        for cut in range(60, 1260, 30):
            endings = [" ".join(words[start : start + ENDING_WORDS]) for start in (cut, cut + 50, cut + 100)]
            print(json.dumps({"start": " ".join(words[cut - 60 : cut]), "endings": endings}), file=file)
    (folder / "task.yaml").write_text(TASK.format(data=folder / "data.jsonl"))


def score(folder: Path, backend: str, settings: str) -> list[tuple[float, str]]:
    """Runs lm-eval, and returns each ending's log-likelihood and whether it is the greedy one."""
    command = ["lm_eval", "--model", backend, "--model_args", settings, "--tasks", "continuations", "--device", "cpu"]
    command += ["--include_path", str(folder), "--batch_size", "8", "--log_samples"]
    subprocess.run([*command, "--output_path", folder / backend], check=True)
    [path] = (folder / backend).rglob("samples_*.jsonl")
    samples = sorted(map(json.loads, path.read_text().splitlines()), key=lambda sample: int(sample["doc_id"]))
    return [(float(value), str(is_greedy)) for sample in samples for value, is_greedy in sample["filtered_resps"]]


def check_lm_eval(server: Server) -> None:
    with tempfile.TemporaryDirectory() as name:
        write_task(Path(name))
        theirs = score(Path(name), "hf", f"pretrained={MODEL},dtype=float32")
        ours = score(Path(name), "local-completions", f"model={MODEL},base_url={server.url}/v1/completions")
    pairs = list(zip(ours, theirs, strict=True))
    differences = [abs(one[0] - other[0]) for one, other in pairs]
    mean, agreeing = sum(differences) / len(pairs), sum(one[1] == other[1] for one, other in pairs)
    print(f"{len(pairs)} log-likelihoods differ by a mean of {mean:.5f} and at most {max(differences):.5f}")
    print(f"{agreeing} agree on whether the ending is the greedy one")
    assert mean < TOLERANCE * ENDING_WORDS and agreeing >= len(pairs) - 1


def check_guidellm(server: Server) -> None:
    with tempfile.TemporaryDirectory() as name:
        report = Path(name, "report.json")
        command = ["guidellm", "run", "--backend", f"kind=openai_http,target={server.url}"]
        command += ["--profile", "kind=concurrent,streams=4", "--constraint", "kind=max_requests,count=24"]
        command += ["--data", "kind=synthetic_text,prompt_tokens=64,output_tokens=16"]
        subprocess.run([*command, "--output", f"kind=json,path={report}"], check=True, cwd=name)
        requests = json.loads(report.read_text())["benchmarks"][0]["requests"]
    assert len(requests["successful"]) == 24 and not requests["errored"], requests["errored"]
    assert all(request["output_tokens"] == 16 for request in requests["successful"])


def check_promtool(server: Server) -> None:
    """Lints the metrics. promtool may object only to the colon in `vllm:`, which dashboards depend on."""
    metrics = server.metrics()
    linted = subprocess.run(["promtool", "check", "metrics"], input=metrics, text=True, capture_output=True)
    problems = (linted.stdout + linted.stderr).splitlines()
    assert problems and all(problem.endswith("should not contain ':'") for problem in problems), problems
    subprocess.run(["promtool", "check", "metrics"], input=metrics.replace("vllm:", "vllm_"), text=True, check=True)


def main() -> None:
    binary, *flags = arguments(__doc__)
    with serve(binary, MODEL, *flags) as server:
        run_checks(server, check_lm_eval, check_guidellm, check_promtool)


if __name__ == "__main__":
    main()
