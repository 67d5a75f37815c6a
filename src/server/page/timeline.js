// Draws how one answer came about, from the plan and the timings that the server sends with its last chunk.

import { element } from "./markdown.js";

const number = (value, digits = 0) => value.toLocaleString("en", { maximumFractionDigits: digits });
const tokens = (count) => `${number(count)} token${count === 1 ? "" : "s"}`;
const time = (ms) => (ms < 1000 ? `${number(ms, ms < 10 ? 1 : 0)} ms` : `${number(ms / 1000, 1)} s`);
const size = (bytes) =>
  bytes < 2 ** 20 ? `${number(bytes / 2 ** 10)} KiB` : `${number(bytes / 2 ** 20, 1)} MiB`;

function rowsOf({ plan, timeline, timings, decode_device }, outputTokens) {
  const rows = plan.map(({ device, start, end }, index) => {
    const { start_ms: from, end_ms: to } = timeline[index];
    if (device === "cache") return { kind: "cache", name: "cached", from, to, detail: tokens(end - start) };
    return { kind: "read", name: device, from, to, detail: `read ${tokens(end - start)} in ${time(to - from)}` };
  });
  if (timings.kv_bytes > 0) {
    rows.splice(-1, 0, {
      kind: "handoff",
      name: "handoff",
      from: timings.transfer_start_ms,
      to: timings.transfer_end_ms,
      detail: `${size(timings.kv_bytes)} of KV, layer by layer`,
    });
  }
  const rate = timings.decode_tok_s;
  rows.push({
    kind: "decode",
    name: decode_device,
    from: timings.ttft_ms,
    to: timings.ttft_ms + (rate > 0 ? (1000 * (outputTokens - 1)) / rate : 0),
    detail:
      `wrote ${tokens(outputTokens)}` +
      (rate > 0 ? ` at ${number(rate, 1)} tok/s` : "") +
      (timings.drafted > 0 ? `; ${timings.drafted} drafted, ${timings.accepted} kept` : ""),
  });
  return rows;
}

// A long answer would squeeze the prompt's bars to nothing, so it then gets its own, coarser scale.
const PROMPT_SHARE = 0.55;

export function renderTimeline(report, outputTokens) {
  const rows = rowsOf(report, outputTokens);
  const first = report.timings.ttft_ms;
  const total = rows.at(-1).to;
  const share = Math.max(first / total, PROMPT_SHARE);
  const place = (ms) =>
    100 * (ms <= first ? (share * ms) / first : share + ((1 - share) * (ms - first)) / (total - first));

  const squeezed = share > first / total ? " (the answer's bar is shortened)" : "";
  const caption = `First token after ${time(first)}, done after ${time(total)}${squeezed}`;
  const figure = element("figure", { className: "timeline" }, [element("figcaption", {}, [caption])]);
  for (const { kind, name, from, to, detail } of rows) {
    const bar = element("span", { className: `bar ${kind}` });
    bar.style.left = `${place(from)}%`;
    bar.style.width = `${place(Math.min(to, total)) - place(from)}%`;
    figure.append(
      element("span", { className: "name", title: name }, [name]),
      element("span", { className: "track", ariaHidden: "true" }, [bar]),
      element("span", { className: "detail" }, [detail]),
    );
  }
  return figure;
}
