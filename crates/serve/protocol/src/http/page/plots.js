// Plots of the last two minutes, from /metrics.

const WINDOW_MS = 120_000;
const POLL_MS = 1000;
// Rates and means are over this many polls, since one step of a slow machine can outlast a poll.
const SMOOTHING = 3;

const rate = (name) => (now, then) => ((now[name] - then[name]) * 1000) / (now.time - then.time);
const meanMs = (name) => (now, then) =>
  (1000 * (now[`${name}_sum`] - then[`${name}_sum`])) / (now[`${name}_count`] - then[`${name}_count`]);

const PLOTS = [
  ["Throughput, tokens/s", { output: rate("generation_tokens_total"), prompt: rate("prompt_tokens_total") }, 10],
  ["Latency, ms", {
    "between tokens": meanMs("inter_token_latency_seconds"),
    "to first token": meanMs("time_to_first_token_seconds"),
  }, 10],
  ["Queue, requests", { running: (now) => now.num_requests_running, waiting: (now) => now.num_requests_waiting }, 4],
  ["KV cache, % in use", { held: (now) => 100 * now.kv_cache_usage_perc }, 1],
].map(([title, series, leastTop]) => {
  const add = (parent, tag, properties) => parent.appendChild(Object.assign(document.createElement(tag), properties));
  const figure = add(document.getElementById("plots"), "figure");
  const caption = add(figure, "figcaption");
  add(caption, "b", { textContent: title });
  const lines = Object.entries(series).map(([name, value], index) => (
    { name, value, points: [], legend: add(caption, "span", { className: ["first", "second"][index] }) }
  ));
  return { lines, leastTop, canvas: add(figure, "canvas", { role: "img", ariaLabel: title }) };
});

const show = (value) => (Number.isFinite(value) ? Number(value.toPrecision(3)).toLocaleString() : "–");

function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return power * [1, 2, 4, 6, 8, 10].find((step) => step * power >= value);
}

function draw({ lines, leastTop, canvas }) {
  const { clientWidth: width, clientHeight: height } = canvas;
  [canvas.width, canvas.height] = [width * devicePixelRatio, height * devicePixelRatio];
  const pen = canvas.getContext("2d");
  pen.scale(devicePixelRatio, devicePixelRatio);
  const color = (name) => getComputedStyle(canvas).getPropertyValue(name);
  const values = lines.flatMap((line) => line.points.map((point) => point.value)).filter(Number.isFinite);
  const top = roundUp(Math.max(leastTop, ...values));
  const [left, right, bottom, now] = [48, width - 4, height - 18, performance.now()];
  const x = (time) => right - ((now - time) / WINDOW_MS) * (right - left);
  const y = (value) => bottom - (value / top) * (bottom - 10);

  Object.assign(pen, { font: "11px system-ui", textAlign: "right", textBaseline: "middle" });
  for (const level of [0, top / 2, top]) {
    pen.fillStyle = color("--line");
    pen.fillRect(left, Math.round(y(level)), right - left, 1);
    pen.fillStyle = color("--quiet");
    pen.fillText(show(level), left - 6, y(level));
  }
  pen.fillText("now", right, height - 6);
  pen.textAlign = "left";
  pen.fillText("2 min ago", left, height - 6);

  for (const { name, points, legend } of lines) {
    legend.textContent = `${name} ${show(points.at(-1)?.value)}`;
    Object.assign(pen, { strokeStyle: getComputedStyle(legend).color, lineWidth: 2, lineCap: "round", lineJoin: "round" });
    pen.beginPath();
    points.forEach(({ time, value }, index) => {
      if (!Number.isFinite(value)) return;
      if (!Number.isFinite(points[index - 1]?.value)) pen.moveTo(x(time), y(value));
      pen.lineTo(x(time) + 0.01, y(value));
    });
    pen.stroke();
  }
}

async function scrape() {
  const response = await fetch("metrics", { signal: AbortSignal.timeout(5 * POLL_MS) });
  if (!response.ok) throw new Error(response.statusText);
  const samples = (await response.text()).matchAll(/^(?:vllm:|flowrig_router_)(\w+)(?:\{.*\})? (\S+)$/gm);
  return { time: performance.now(), ...Object.fromEntries([...samples].map(([, name, value]) => [name, Number(value)])) };
}

window.onresize = () => PLOTS.forEach(draw);
for (let recent = []; ; await new Promise((wake) => setTimeout(wake, POLL_MS))) {
  const now = await scrape().catch(() => null);
  const status = { className: now ? "" : "error", textContent: now ? "Live" : "The server does not answer" };
  Object.assign(document.getElementById("status"), status);
  // Counters start again with the server.
  recent = now && !(now.generation_tokens_total < recent[0]?.generation_tokens_total) ? [...recent.slice(-SMOOTHING), now] : [];
  const time = performance.now();
  for (const line of PLOTS.flatMap((plot) => plot.lines)) {
    const value = recent.length ? line.value(now, recent[0]) : NaN;
    line.points = [...line.points.filter((point) => time - point.time < WINDOW_MS), { time, value }];
  }
  PLOTS.forEach(draw);
}
