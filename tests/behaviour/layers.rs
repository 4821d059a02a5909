//! Who may import whom. `docs/architecture.md` gives the rules.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use regex::Regex;

fn root() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("src")
}

/// The code of each file of a module, without its comments.
fn sources(module: &Path) -> BTreeMap<PathBuf, String> {
    if let Ok(entries) = fs::read_dir(module) {
        return entries.flat_map(|entry| sources(&entry.unwrap().path())).collect();
    }
    let file = module.with_extension("rs");
    let code = |text: String| text.lines().filter(|line| !line.trim_start().starts_with("//")).collect();
    fs::read_to_string(&file).map(|text| (file, code(text))).into_iter().collect()
}

fn captures(pattern: &str, text: &str) -> Vec<String> {
    Regex::new(pattern).unwrap().captures_iter(text).map(|found| found[1].to_owned()).collect()
}

/// The modules of the library that this code names. An item taken from the crate's root is public, and gives none.
fn modules_named(code: &str) -> Vec<String> {
    captures(r"(?:crate|nextok::internal)::([a-z_]+)", code)
}

#[test]
fn imports_point_only_upwards_and_no_use_imports_another() {
    let modules = captures(r"(?m)^mod (\w+);", &fs::read_to_string(root().join("lib.rs")).unwrap());
    let place = |name: &str| modules.iter().position(|module| module == name).unwrap();
    for (index, module) in modules.iter().enumerate() {
        let files = sources(&root().join(module));
        assert!(!files.is_empty(), "{module}");
        for (file, code) in files {
            for target in modules_named(&code) {
                assert!(target == *module || place(&target) < index.min(place("batch")), "{file:?} imports {target}");
            }
            assert!(index > place("api") || captures("(crate::[A-Z{])", &code).is_empty(), "{file:?} imports the root");
        }
    }
}

#[test]
fn the_commands_load_and_run_a_model_through_the_public_api() {
    let below_the_api = ["api", "runtime", "engine", "decode", "model", "backend", "kernels", "kv", "step", "text"];
    let uses = ["batch", "chat", "score", "server", "rows"].map(String::from);
    let commands = ["generate", "chat", "batch", "score", "serve", "options", "prompt", "rows", "statistics"];
    for module in uses.into_iter().chain(commands.map(|command| format!("cli/{command}"))) {
        let files = sources(&root().join(&module));
        assert!(!files.is_empty(), "{module}");
        // That file only compares logits that the public API has given, with our kernels.
        for (file, code) in files.iter().filter(|(file, _)| !file.ends_with("score/damage.rs")) {
            let inner = modules_named(code).into_iter().find(|target| below_the_api.contains(&target.as_str()));
            assert_eq!(inner, None, "in {file:?}");
        }
    }
}

#[test]
fn no_two_files_of_a_folder_import_each_other() {
    let files = sources(&root());
    let mut imports = BTreeSet::new();
    for (file, code) in files.iter().filter(|(file, _)| !file.ends_with("mod.rs")) {
        let Some(parent) = files.get(&file.with_file_name("mod.rs")) else { continue };
        let used = captures(r"use super::(\w+|\{[^;]*\})", code).join(" ");
        for name in captures(r"(\w+)", &used) {
            // The name is a sibling's, or that of an item which the folder takes from one.
            let owners = captures(&format!(r"use (\w+)::(?:\{{[^;]*)?\b{name}\b"), parent);
            let sibling = owners.first().unwrap_or(&name);
            imports.insert((file.clone(), file.with_file_name(sibling).with_extension("rs")));
        }
    }
    assert!(imports.contains(&(root().join("decode/branch.rs"), root().join("decode/plan.rs"))));
    let mutual = imports.iter().find(|(one, other)| imports.contains(&(other.clone(), one.clone())));
    assert_eq!(mutual, None);
}
