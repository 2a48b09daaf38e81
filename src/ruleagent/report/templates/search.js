const [USER, ITEM] = ["0", "1"];
const ALIASES = { user: USER, account: USER, item: ITEM, title: "title" };

// An ID is shown without the ".0" that a table may have given it.
const asId = (word) => word.replace(/^(\d+)\.0$/, "$1");
const isId = (cell) => cell.column === USER || cell.column === ITEM;

// IDs and numbers must match whole: 436 is not in 1436, or in a reason.
function holds(cell, word, columnWasNamed) {
  if (isId(cell)) return cell.text === asId(word);
  if (cell.text === word || /^[-+\d.]+$/.test(cell.text)) return cell.text === word;
  if (/^\d{4}-\d/.test(word)) return cell.text.includes(word);
  if (cell.column === "title" && /^\(?\d+\)?$/.test(word)) return cell.text.split(/[\s()]+/).includes(word.replace(/[()]/g, ""));
  return (columnWasNamed || !/^[\d.]+$/.test(word)) && cell.text.includes(word);
}

function searchable(list) {
  const [box, status] = [list.querySelector("input"), list.querySelector("[role=status]")];
  const columns = JSON.parse(list.dataset.columns);
  const rows = [...list.querySelectorAll("tbody tr")].map((element) => ({
    element,
    rules: JSON.parse(element.dataset.rules ?? "[]").map((id) => id.toLowerCase()),
    cells: [...element.querySelectorAll("[data-column]")].map((cell) => ({
      column: cell.dataset.column,
      text: cell.textContent.toLowerCase(),
    })),
  }));
  // The longest first, as one column's name may begin another's.
  const names = [...columns.map((name, place) => [name.toLowerCase(), `${place}`]), ...Object.entries(ALIASES)]
    .sort(([one], [other]) => other.length - one.length);
  const inColumn = (column, word) => (row) => row.cells.some((cell) => cell.column === column && holds(cell, word, true));
  const occurs = (column, word) => rows.some(inColumn(column, word));

  // Turns a query into tests that a row must all pass, and notes on how its bare IDs were read.
  function parse(query, tests = [], notes = []) {
    if (!query) return { tests, notes };
    const [name, column] = [["rule", "rule"], ...names].find(([own]) => query.startsWith(own) && /^[\s:=]+\S/.test(query.slice(own.length))) ?? [];
    const text = name === undefined ? query : query.slice(name.length).replace(/^[\s:=]+/, "");
    // An ID may hold spaces.
    const isWhole = column === "rule" ? rows.some((row) => row.rules.includes(text)) : occurs(USER, text) || occurs(ITEM, text);
    const word = isWhole ? text : text.split(/\s/)[0];
    if (column === "rule") tests.push((row) => row.rules.includes(word));
    else if (column) tests.push(inColumn(column, word));
    else if (occurs(USER, word)) {
      tests.push(inColumn(USER, word));
      notes.push(`${columns[USER]} ${asId(word)}` + (occurs(ITEM, word) ? `. For the item, type "item ${word}"` : ""));
    } else if (occurs(ITEM, word)) {
      tests.push(inColumn(ITEM, word));
      notes.push(`${columns[ITEM]} ${asId(word)}`);
    } else tests.push((row) => row.cells.some((cell) => holds(cell, word, false)));
    return parse(text.slice(word.length).trim(), tests, notes);
  }

  function filter() {
    const { tests, notes } = parse(box.value.trim().toLowerCase());
    rows.forEach((row) => (row.element.hidden = !tests.every((test) => test(row))));
    const shown = rows.filter((row) => !row.element.hidden).length;
    status.textContent = `${shown} of ${rows.length} shown${notes.length ? ", for " + notes.join(" and ") : ""}`;
  }

  box.addEventListener("input", filter);
  // A browser may put the text back after Back.
  window.addEventListener("pageshow", filter);
}

document.querySelectorAll(".searchable").forEach(searchable);
