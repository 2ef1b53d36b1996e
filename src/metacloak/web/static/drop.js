// List the files of a drop event, including those in dropped directories.

const SYSTEM_FILE_PATTERN = /^\.(_.*|DS_Store|localized)$/;

/** Returns the files in `transfer`. `onUnreadable` gets the name of each that cannot be opened. */
export async function listDroppedFiles(transfer, onUnreadable) {
  // Read before the first `await`: the browser empties `transfer` when the event handler returns.
  const rootEntries = [...transfer.items]
    .filter((item) => item.kind === "file")
    .map((item) => item.webkitGetAsEntry() ?? item.getAsFile());
  const files = [];
  async function visitEntry(entry) {
    try {
      if (entry instanceof File) files.push(entry);
      else if (entry.isFile) files.push(await new Promise(entry.file.bind(entry)));
      else for await (const child of listChildEntries(entry)) await visitEntry(child);
    } catch {
      onUnreadable(entry.name);
    }
  }
  for (const entry of rootEntries.filter(Boolean)) await visitEntry(entry);
  return files;
}

/** Hidden files are listed, because an iCloud placeholder is one. */
async function* listChildEntries(directory) {
  const reader = directory.createReader();
  while (true) {
    const entries = await new Promise(reader.readEntries.bind(reader));
    if (!entries.length) return;
    yield* entries.filter((entry) =>
      entry.isFile ? !SYSTEM_FILE_PATTERN.test(entry.name) : !entry.name.startsWith("."),
    );
  }
}
