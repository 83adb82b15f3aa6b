// Where the data comes from: the server, or the copy inside a saved page.

const SAVED_PAGE_EPISODES = 32;

function serverSource() {
  async function get(name, query = {}, signal = undefined) {
    const response = await fetch(`api/${name}?${new URLSearchParams(query)}`, { signal });
    if (!response.ok) throw new Error(await response.text());
    return response.json();
  }
  return {
    revision: () => get("revision"),
    overview: () => get("overview"),
    totals: () => get("totals"),
    page: (filters, start, signal) => get("groups", { ...filters, ...start }, signal),
  };
}

function savedSource(saved) {
  async function page(filters, start) {
    const groups = [];
    let shown = 0;
    for (let index = start?.index ?? 0; index < saved.groups.length; index++) {
      const group = saved.groups[index];
      const episodes = group.episodes.map((episode) => ({ ...episode, passes: passes(group, episode, filters) }));
      if (!episodes.some((episode) => episode.passes)) continue;
      if (shown >= SAVED_PAGE_EPISODES) return { groups, next: { index } };
      groups.push({ ...group, episodes });
      shown += episodes.length;
    }
    return { groups, next: null };
  }
  return { overview: async () => saved.overview, totals: async () => saved.totals, page };
}

// The rules of search.py.
function passes(group, episode, { step, split, status, min_reward, max_reward, text }) {
  const reward = episode.reward ?? NaN;
  if (step && group.step !== Number(step)) return false;
  if (split && group.split !== split) return false;
  if (status && episode.status !== status) return false;
  if (min_reward && !(reward >= Number(min_reward))) return false;
  if (max_reward && !(reward <= Number(max_reward))) return false;
  if (!text) return true;
  const holds = (values, needle) => values.some((value) => value?.toLowerCase().includes(needle.toLowerCase()));
  const plain = [episode.error, group.group_id, group.task_set, ...episode.rows.map((row) => row.text)];
  return holds(plain, text) || holds([group.task, episode.messages], JSON.stringify(text).slice(1, -1));
}
