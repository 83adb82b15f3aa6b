// Holds the page's state: the filters, the page of groups, and following a run that is still going.

const POLL_MILLISECONDS = 2000;
const TYPING_MILLISECONDS = 250;

const saved = JSON.parse(byId("saved-run").textContent);
const source = saved ? savedSource(saved) : serverSource();
const form = byId("filters");
// `starts` has the start of each page up to the one shown.
const state = { starts: [null], page: null, request: null, typing: null, redraw: [] };

function setFilters(values) {
  for (const [name, value] of Object.entries(values)) form.elements[name].value = value;
  showGroups([null]);
}

function jumpTo(values) {
  setFilters({ step: "", min_reward: "", max_reward: "", status: "", split: "", text: "", ...values });
  form.scrollIntoView();
}

async function showOverview() {
  const { name, model, step, curves, times, damaged_lines } = await source.overview();
  document.title = `${name} · rollout view`;
  byId("name").textContent = name;
  byId("facts").textContent = [model, step > 0 && `step ${step}`].filter(Boolean).join(" · ");
  const onStep = (step) => setFilters({ step });
  state.redraw = [
    addCharts(byId("curves"), curves, drawCurves, latestValues, onStep),
    addCharts(byId("times"), times, drawBars, sharesOfTime, onStep),
  ];
  state.redraw.forEach((draw) => draw());
  note("no-metrics", step == null && "There are no metrics yet.");
  note("metrics", damaged_lines > 0 && `Left out ${counted(damaged_lines, "damaged line")} of metrics.jsonl.`);
}

async function showTotals() {
  const { episodes, groups, statuses, failures, dropped, unreadable } = await source.totals();
  byId("counts").textContent = `${counted(episodes, "episode")} in ${counted(groups, "group")}`;
  const listed = [...form.elements.status.options].map((option) => option.value);
  for (const status of Object.keys(statuses)) if (!listed.includes(status)) form.elements.status.add(new Option(status));
  const lines = failures.map(({ cause, episodes, example }) => {
    const filters = { status: "failed", text: example ? cause.split("…")[0].trim() : "" };
    const count = button("count failed", counted(episodes, "episode"), () => jumpTo(filters));
    return element("div", "cause", count, example ? folded(visible(cause), example) : cause);
  });
  if (!failures.length) lines.push(element("p", "quiet", "No episode failed."));
  for (const [reason, groups] of dropped) {
    const count = button("count", counted(groups, "group"), () => jumpTo({ split: "dropped" }));
    lines.push(element("div", "cause", count, `dropped: ${reason}`));
  }
  if (!dropped.length) lines.push(element("p", "quiet", "No group was dropped."));
  // Drawing the same list again would close a traceback that someone is reading.
  const drawn = JSON.stringify([failures, dropped]);
  if (drawn !== state.failures) byId("failures").replaceChildren(...lines);
  state.failures = drawn;
  note("parts", unreadable.length > 0 && `These parts cannot be read, and are left out: ${unreadable.join(", ")}`);
  if (saved && saved.groups.length < groups) {
    const share = `${saved.groups.length.toLocaleString("en-US")} of the run's ${counted(groups, "group")}`;
    const scope = "Filters and search see only those. Curves and counts cover the whole run.";
    note("selection", `This file holds ${share}, evenly spaced. ${scope}`);
  }
}

function drawGroups() {
  if (!state.page) return;
  const { groups, next } = state.page;
  const fill = gradualFiller();
  const panels = groups.map((group) => groupPanel(group, byId("mode").value, fill));
  byId("groups").replaceChildren(...(panels.length ? panels : [element("p", "empty quiet", "No groups to show.")]));
  byId("previous").disabled = state.starts.length === 1;
  byId("next").disabled = !next;
  byId("page-number").textContent = `Page ${state.starts.length}`;
  const idsOnly = groups.some(({ episodes }) => episodes.some(({ rows }) => rows.some((row) => !row.pieces)));
  note("tokenizer", idsOnly && "Tokens are shown as ids. For text, copy the model's tokenizer.json into the run folder.");
}

async function showGroups(starts) {
  clearTimeout(state.typing);
  state.request?.abort();
  const { signal } = (state.request = new AbortController());
  const filters = Object.fromEntries([...new FormData(form)].filter(([, value]) => value !== ""));
  // A field accepts "007" and ".5", which are not JSON numbers.
  for (const name of ["step", "min_reward", "max_reward"]) filters[name] &&= String(Number(filters[name]));
  const given = Object.fromEntries(Object.entries(filters).filter(([, value]) => value));
  byId("groups").ariaBusy = "true";
  byId("progress").textContent = filters.text ? "Searching…" : "Loading…";
  if (starts.length === 1) byId("newer").hidden = true;
  try {
    const page = await source.page(given, starts.at(-1), signal);
    if (signal.aborted) return;
    Object.assign(state, { page, starts });
    drawGroups();
    byId("progress").textContent = "";
  } catch (error) {
    if (signal.aborted) return;
    byId("progress").textContent = `Could not load the groups: ${error.message}`;
  }
  byId("groups").ariaBusy = "false";
}

async function turnPage(starts) {
  await showGroups(starts);
  form.scrollIntoView();
}

// New groups replace those shown only if nobody can be reading them.
async function offerNewGroups() {
  const reading = state.starts.length > 1 || scrollY > 0 || byId("groups").matches(":hover");
  const filtered = [...new FormData(form).values()].some(Boolean);
  if (!filtered && !(reading && state.page?.groups.length)) await showGroups([null]);
  else byId("newer").hidden = false;
}

function showConnection(text, kind) {
  Object.assign(byId("connection"), { textContent: text, className: `badge ${kind}` });
}

async function follow() {
  let seen = {};
  for (;;) {
    try {
      const now = await source.revision();
      showConnection("connected", "good");
      const newParts = now.parts !== seen.parts;
      await Promise.all([
        now.metrics !== seen.metrics && showOverview(),
        newParts && (state.page ? offerNewGroups() : showGroups([null])),
      ]);
      // Last, because the first count reads every part.
      if (newParts) await showTotals();
      seen = now;
    } catch (error) {
      showConnection(error instanceof TypeError ? "disconnected" : error.message, "failed");
    }
    await new Promise((resolve) => setTimeout(resolve, POLL_MILLISECONDS));
  }
}

function applyFiltersSoon() {
  clearTimeout(state.typing);
  state.request?.abort();
  byId("groups").ariaBusy = "true";
  state.typing = setTimeout(() => showGroups([null]), TYPING_MILLISECONDS);
}

form.addEventListener("input", applyFiltersSoon);
form.addEventListener("reset", applyFiltersSoon);
form.addEventListener("submit", (event) => event.preventDefault());
byId("mode").onchange = drawGroups;
byId("newer").onclick = () => showGroups([null]);
byId("next").onclick = () => turnPage([...state.starts, state.page.next]);
byId("previous").onclick = () => turnPage(state.starts.slice(0, -1));
byId("groups").onpointerover = showTokenTip;
byId("groups").onpointerleave = hideTip;
addEventListener("resize", () => state.redraw.forEach((draw) => draw()));

if (saved) {
  showConnection("saved copy", "");
  showOverview();
  showTotals();
  showGroups([null]);
} else {
  follow();
}
