const box = document.getElementById("search");
const choice = document.getElementById("column");
const rows = [...document.querySelectorAll("#lowest-rows tbody tr")].map((element) => ({
  element,
  rule: element.dataset.rule.toLowerCase(),
  cells: [...element.querySelectorAll("[data-column]")].map((cell) => ({
    column: cell.dataset.column,
    text: cell.textContent.toLowerCase(),
  })),
}));
const isId = (cell) => cell.column === "0" || cell.column === "1";
const ids = new Set(rows.flatMap((row) => row.cells.filter(isId).map((cell) => cell.text)));

// Unless its column is chosen, what may be an ID must be a whole cell: 436 is not in 1436, or in a reason.
function holds(row, word) {
  const mayBeId = !choice.value && (ids.has(word) || /^\S*\d\S*$/.test(word));
  return row.cells.some((cell) => {
    if (choice.value && cell.column !== choice.value) return false;
    if (cell.text === word || isId(cell) || /^[-+\d.]+$/.test(cell.text)) return cell.text === word;
    if (!mayBeId) return cell.text.includes(word);
    if (cell.column === "title") return !ids.has(word) && cell.text.split(/[\s()]+/).includes(word.replace(/[()]/g, ""));
    return /^\d{4}-\d/.test(word) && cell.text.startsWith(word);
  });
}

function matches(row, query) {
  if (choice.value === "rule") return row.rule === query.replace(/^rule\s+/, "");
  const named = query.match(/(?:^|\s)rule\s+(\S+)/);
  if (named && choice.value === "") {
    const rest = query.replace(named[0], "").trim();
    return query === `rule ${row.rule}` || (row.rule === named[1] && (!rest || matches(row, rest)));
  }
  return holds(row, query) || (!ids.has(query) && query.split(/\s+/).every((word) => holds(row, word)));
}

function filter() {
  const query = box.value.trim().toLowerCase();
  rows.forEach((row) => (row.element.hidden = query !== "" && !matches(row, query)));
  const shown = rows.filter((row) => !row.element.hidden).length;
  document.getElementById("found").textContent = `${shown} of ${rows.length} shown`;
}

box.addEventListener("input", filter);
choice.addEventListener("input", filter);
// A browser may put the text back after Back.
window.addEventListener("pageshow", filter);
