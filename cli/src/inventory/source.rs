//! Works out what kind of inventory a path names, and hands it to the right parser.

use std::path::Path;
use std::{fs, io};

use super::document::{Document, Syntax};
use super::error::{Cause, InventoryError};
use super::graph::Graph;
use super::{files, ini, listing, script, tree, vars_dirs};

const IGNORED_NAMES: &[&str] = &["group_vars", "host_vars", "vars_plugins"];
const IGNORED_EXTENSIONS: &[&str] = &["bak", "cfg", "md", "orig", "pyc", "pyo", "retry", "rpm", "rst", "swp", "txt"];

pub(super) fn read(path: &Path, graph: &mut Graph) -> Result<(), InventoryError> {
    if path == Path::new("-") {
        let name = Path::new("<stdin>");
        return parse(name, &files::read_text(io::stdin().lock(), name)?, graph);
    }
    let metadata = fs::metadata(path).map_err(files::io_error(path))?;
    if metadata.is_dir() {
        for file in files::walk(path, is_inventory)? {
            // A placeholder among other files is harmless.
            read_file(&file, graph).or_else(|error| if error.is_empty_file() { Ok(()) } else { Err(error) })?;
        }
        vars_dirs::read(path, graph)
    } else if metadata.is_file() {
        read_file(path, graph)?;
        path.parent().map_or(Ok(()), |directory| vars_dirs::read(directory, graph))
    } else {
        // A pipe can be read only once, and has nothing beside it.
        parse(path, &files::read_file(path)?, graph)
    }
}

fn is_inventory(path: &Path) -> bool {
    !IGNORED_NAMES.contains(&files::name(path)) && !IGNORED_EXTENSIONS.contains(&files::extension(path))
}

fn read_file(path: &Path, graph: &mut Graph) -> Result<(), InventoryError> {
    if script::is_script(path).map_err(files::io_error(path))? {
        script::read(path, graph)
    } else {
        parse(path, &files::read_file(path)?, graph)
    }
}

fn parse(file: &Path, text: &str, graph: &mut Graph) -> Result<(), InventoryError> {
    if text.trim().is_empty() {
        return Err(Cause::Empty.at(file, None));
    }
    let Some(syntax) = document_syntax(file, text) else {
        return ini::parse(file, text, graph).map_err(|error| {
            if text.starts_with("#!/") { Cause::ScriptNotExecutable.at(file, Some(1)) } else { error }
        });
    };
    let document = Document::parse(file, text, syntax)?;
    if document.root.get("plugin").is_some_and(|plugin| plugin.is_string()) {
        Err(document.error(&["plugin"], Cause::Plugin))
    } else if listing::is_listing(&document) {
        listing::parse(&document, graph)
    } else {
        tree::parse(&document, graph)
    }
}

/// `None` means INI. The content decides, since inventories often have no extension and pipes never do.
fn document_syntax(file: &Path, text: &str) -> Option<Syntax> {
    let first_line = text.lines().map(str::trim).find(|line| !line.is_empty() && !line.starts_with(['#', ';']))?;
    let first_word = first_line.split_whitespace().next()?;
    let is_yaml_key = first_word.ends_with(':') && !first_word.ends_with("::");
    let is_yaml = is_yaml_key
        || matches!(first_word, "---" | "%YAML")
        || first_word.starts_with('{')
        || matches!(files::extension(file), "yml" | "yaml" | "json");
    (is_yaml && !first_word.starts_with('[')).then(|| Syntax::of(file, text))
}
