//! Each module imports only from those that `lib.rs` lists above it, and no use imports another.

use std::fs;
use std::path::Path;

fn sources(path: &Path) -> String {
    match fs::read_dir(path) {
        Ok(entries) => entries.map(|entry| sources(&entry.unwrap().path())).collect(),
        Err(_) => fs::read_to_string(path.with_extension("rs")).unwrap_or_default(),
    }
}

#[test]
fn imports_point_only_upwards() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let library = sources(&root.join("lib"));
    let modules: Vec<_> = library.lines().filter_map(|line| line.strip_prefix("mod ")?.strip_suffix(';')).collect();
    let first_use = modules.iter().position(|&module| module == "api").unwrap() + 1;
    assert!(modules.len() > first_use);
    for (index, module) in modules.iter().enumerate() {
        let text = sources(&root.join(module));
        assert!(!text.is_empty(), "{module}");
        let code = text.lines().filter(|line| !line.trim_start().starts_with("//"));
        for path in code.flat_map(|line| line.split("crate::").skip(1)) {
            let target = path.split(|letter: char| !letter.is_alphanumeric() && !"$_".contains(letter)).next().unwrap();
            assert!(target == *module || modules[..index.min(first_use)].contains(&target), "{module} imports {path}");
        }
    }
}
