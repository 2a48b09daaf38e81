const box = document.getElementById("search");
const rows = [...document.querySelectorAll("#lowest-rows tbody tr")];
const texts = rows.map((row) => [...row.cells].map((cell) => cell.textContent).join(" ").toLowerCase());
box.addEventListener("input", () => {
  const words = box.value.toLowerCase().split(/\s+/);
  rows.forEach((row, place) => (row.hidden = !words.every((word) => texts[place].includes(word))));
  const shown = rows.filter((row) => !row.hidden).length;
  document.getElementById("found").textContent = `${shown} of ${rows.length} shown`;
});
