// Shows the page that the address names. A report unpacks it; the dashboard asks its server, again and again.
"use strict";

const POLL_MS = 2000;
const AXIS = { gridcolor: "var(--line)", zeroline: false, ticklabelstandoff: 5, title: { font: { size: 12 } } };
const CHART_THEME = {
  paper_bgcolor: "rgba(0,0,0,0)",
  plot_bgcolor: "rgba(0,0,0,0)",
  font: { color: "var(--muted)", family: "var(--sans)", size: 12 },
  margin: { l: 52, r: 8, t: 8, b: 42 },
  legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom", font: { size: 11 } },
  hoverlabel: { bgcolor: "var(--card)", bordercolor: "var(--edge)", font: { color: "var(--text)" }, namelength: -1 },
  hovermode: "closest",
  uirevision: "kept",
  template: { layout: { xaxis: AXIS, yaxis: AXIS } },
};

const holder = document.getElementById("page");
const trouble = document.getElementById("trouble");
const packed = JSON.parse(document.getElementById("packed")?.textContent ?? "null");
const overview = holder.innerHTML;
let shown = { name: packed ? "" : null, html: overview, version: "" };
let latestRequest = 0;

function themed(json) {
  const style = getComputedStyle(document.body);
  return JSON.parse(json, (_, value) => {
    const variable = typeof value === "string" && value.match(/^var\((--[\w-]+)\)$/);
    return variable ? style.getPropertyValue(variable[1]).trim() : value;
  });
}

async function draw(chart) {
  const { data, layout } = themed(chart.dataset.figure);
  const theme = themed(JSON.stringify(CHART_THEME));
  const isNew = !chart.data;
  await Plotly.react(chart, data, { ...theme, ...layout }, { displayModeBar: false, responsive: true });
  if (isNew) {
    chart.on("plotly_click", ({ points }) => {
      if (points[0].customdata) location.hash = points[0].customdata;
    });
  }
  chart.classList.add("drawn");
}

function drawCharts() {
  if (window.Plotly) holder.querySelectorAll(".chart").forEach(draw);
}

// The first chart takes several times as long as a later one. While a long log replays, there is time for it.
async function rehearse() {
  const stage = document.body.appendChild(document.createElement("div"));
  stage.style.cssText = "position: fixed; width: 400px; visibility: hidden";
  const trace = { x: [1, 9], y: [1, 9], mode: "lines+markers", marker: { size: [7, 7] } };
  const layout = { ...themed(JSON.stringify(CHART_THEME)), showlegend: true, xaxis: { type: "log", title: { text: "x" } } };
  await Plotly.react(stage, [trace], layout, { displayModeBar: false });
  Plotly.purge(stage);
  stage.remove();
}

// An update leaves the reader where they were: what is unfolded, scrolled or zoomed stays so.
function show(html, isUpdate) {
  const before = [...holder.querySelectorAll("[id]:is(details, .scroll, .chart)")];
  const states = before.map((old) => ({ old, top: old.scrollTop, left: old.scrollLeft }));
  const height = scrollY;
  holder.innerHTML = html;
  document.title = `${holder.querySelector("nav").lastElementChild.textContent} · autokernel`;
  for (const { old, top, left } of states) {
    const fresh = isUpdate && document.getElementById(old.id);
    if (fresh && old.matches(".chart")) {
      old.dataset.figure = fresh.dataset.figure;
      fresh.replaceWith(old);
    } else if (fresh) {
      fresh.open = old.open;
      fresh.scrollTo(left, top);
    } else if (old.data) {
      Plotly.purge(old);
    }
  }
  scrollTo(0, isUpdate ? height : 0);
  drawCharts();
}

async function unpack(name) {
  if (!name) return { html: overview };
  const text = Object.hasOwn(packed, name) ? packed[name] : packed.missing;
  const bytes = Uint8Array.from(atob(text), (letter) => letter.charCodeAt(0));
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  return { html: await new Response(stream).text() };
}

async function ask(name) {
  const seen = name === shown.name ? shown.version : "";
  const response = await fetch(`page?name=${name.replace(/[&#+]/g, encodeURIComponent)}&seen=${seen}`).catch(() => {
    throw new Error("The dashboard's server does not answer. What you see may be out of date.");
  });
  if (response.status === 204) return shown;
  if (response.status >= 500) throw new Error(await response.text());
  return { html: await response.text(), version: response.headers.get("X-Version") };
}

async function refresh() {
  const name = location.hash.slice(1);
  const request = ++latestRequest;
  try {
    const page = await (packed ? unpack(name) : ask(name));
    if (request !== latestRequest) return;
    if (name !== shown.name || page.html !== shown.html) show(page.html, name === shown.name);
    shown = { ...page, name };
    trouble.hidden = true;
  } catch (error) {
    trouble.textContent = error.message;
    trouble.hidden = false;
  }
}

async function poll() {
  if (!document.hidden || shown.name === null) await refresh();
  setTimeout(poll, POLL_MS);
}

addEventListener("hashchange", refresh);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", drawCharts);
document.getElementById("plotly")?.addEventListener("load", () => (shown.name === null ? rehearse() : drawCharts()));
drawCharts();
if (packed) refresh();
else poll();
