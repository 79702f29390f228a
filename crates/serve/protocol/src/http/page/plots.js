// Plots of the last two minutes, from /metrics.

const WINDOW_MS = 120_000;
// Rates and means are over this many polls, since one step of a slow machine can outlast a poll.
const SMOOTHING = 3;

// A series with labels appears only with its first event.
const increase = (name, now, then) => now[name] - (then[name] ?? 0);
const rate = (name) => (now, then) => (increase(name, now, then) * 1000) / (now.time - then.time);
const meanSeconds = (name) => (now, then) => increase(`${name}_sum`, now, then) / increase(`${name}_count`, now, then);

const asNumber = (value) => Number(value.toPrecision(3)).toLocaleString();
const asDuration = (seconds) => (seconds < 1 ? `${asNumber(seconds * 1000)} ms` : `${asNumber(seconds)} s`);
const LATENCY = { leastTop: 0.01, format: asDuration };

// Series share a plot only if they are of one size. A first token can take a thousand times as long as the next.
const PLOTS = [
  { title: "Output, tokens/s", series: { output: rate("generation_tokens_total") }, leastTop: 10 },
  { title: "Prompts, tokens/s", series: { computed: rate("prefill_tokens_total") }, leastTop: 10 },
  { title: "Time between tokens", series: { mean: meanSeconds("inter_token_latency_seconds") }, ...LATENCY },
  { title: "Time to first token", series: { mean: meanSeconds("time_to_first_token_seconds") }, ...LATENCY },
  {
    title: "Queue, requests",
    series: { running: (now) => now.num_requests_running, waiting: (now) => now.num_requests_waiting },
    leastTop: 4,
  },
  { title: "KV cache, % in use", series: { held: (now) => 100 * now.kv_cache_usage_perc }, leastTop: 1 },
].map(({ title, series, leastTop, format = asNumber }) => {
  const figure = add(byId("plots"), "figure");
  const caption = add(figure, "figcaption");
  add(caption, "b", "", title);
  const lines = Object.entries(series).map(([name, value], index) => (
    { name, value, points: [], legend: add(caption, "span", ["first", "second"][index]) }
  ));
  return { title, lines, leastTop, format, canvas: Object.assign(add(figure, "canvas"), { role: "img" }) };
});

function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return power * [1, 2, 4, 6, 8, 10].find((step) => step * power >= value);
}

function draw({ title, lines, leastTop, format, canvas }) {
  const { clientWidth: width, clientHeight: height } = canvas;
  [canvas.width, canvas.height] = [width * devicePixelRatio, height * devicePixelRatio];
  const pen = canvas.getContext("2d");
  pen.scale(devicePixelRatio, devicePixelRatio);
  const color = (name) => getComputedStyle(canvas).getPropertyValue(name);
  const values = lines.flatMap((line) => line.points.map((point) => point.value)).filter(Number.isFinite);
  const top = roundUp(Math.max(leastTop, ...values));
  canvas.ariaLabel = `${title}, from 0 to ${format(top)}`;
  const [left, right, bottom, now] = [50, width - 4, height - 18, performance.now()];
  const x = (time) => right - ((now - time) / WINDOW_MS) * (right - left);
  const y = (value) => bottom - (value / top) * (bottom - 10);

  Object.assign(pen, { font: "11px system-ui", textAlign: "right", textBaseline: "middle" });
  for (const level of [0, top / 2, top]) {
    pen.fillStyle = color("--line");
    pen.fillRect(left, Math.round(y(level)), right - left, 1);
    pen.fillStyle = color("--quiet");
    pen.fillText(format(level), left - 6, y(level));
  }
  pen.fillText("now", right, height - 6);
  pen.textAlign = "left";
  pen.fillText("2 min ago", left, height - 6);

  for (const { name, points, legend } of lines) {
    // A latency has a value only just after a token, so its last one stays on show.
    const last = format === asDuration ? points.findLast(({ value }) => Number.isFinite(value)) : points.at(-1);
    setText(legend, `${name} ${Number.isFinite(last?.value) ? format(last.value) : "–"}`);
    pen.strokeStyle = getComputedStyle(legend).color;
    Object.assign(pen, { lineWidth: 2, lineCap: "round", lineJoin: "round" });
    pen.beginPath();
    points.forEach(({ time, value }, index) => {
      if (!Number.isFinite(value)) return;
      if (!Number.isFinite(points[index - 1]?.value)) pen.moveTo(x(time), y(value));
      pen.lineTo(x(time) + 0.01, y(value));
    });
    pen.stroke();
  }
}

// Sums each metric over its labels, which on a router are its workers and models.
async function scrape() {
  const response = await fetch("metrics", { signal: AbortSignal.timeout(POLL_TIMEOUT_MS) });
  if (!response.ok) throw new Error(response.statusText);
  const samples = (await response.text()).matchAll(/^(?:vllm:|flowrig_(?:router_)?)(\w+)(?:\{.*\})? (\S+)$/gm);
  const sums = { time: performance.now() };
  for (const [, name, value] of samples) sums[name] = (sums[name] ?? 0) + Number(value);
  return sums;
}

window.onresize = () => PLOTS.forEach(draw);
for (let recent = []; ; await sleep(POLL_MS)) {
  const now = await scrape().catch(() => null);
  // Counters start again with the server.
  const hasFallen = (name) => /_(total|count)$/.test(name) && now[name] < recent.at(-1)?.[name];
  if (!now || Object.keys(now).some(hasFallen)) recent = [];
  if (now) recent = [...recent.slice(-SMOOTHING), now];
  const time = performance.now();
  for (const line of PLOTS.flatMap((plot) => plot.lines)) {
    const value = now ? line.value(now, recent[0]) : NaN;
    line.points = [...line.points.filter((point) => time - point.time < WINDOW_MS), { time, value }];
  }
  PLOTS.forEach(draw);
}
