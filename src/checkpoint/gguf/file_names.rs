//! The names of GGUF files: the parts of a split one, and the type that a name tells.

use crate::error::{Result, fail};

pub fn is_gguf(name: &str) -> bool {
    name.rsplit_once('.').is_some_and(|(_, extension)| extension.eq_ignore_ascii_case("gguf"))
}

/// The stem, the part and the number of parts, of a name such as `stem-00002-of-00003.gguf`.
fn split_name(name: &str) -> Option<(&str, usize, usize)> {
    let (rest, count) = name.strip_suffix(".gguf")?.rsplit_once("-of-")?;
    let (stem, part) = rest.rsplit_once('-')?;
    let number = |digits: &str| digits.parse().ok().filter(|&number| digits.len() == 5 && number > 0);
    Some((stem, number(part)?, number(count)?))
}

/// The name without its extension and its part's number.
pub fn stem(name: &str) -> &str {
    match split_name(name) {
        Some((stem, ..)) => stem,
        None if is_gguf(name) => &name[..name.len() - ".gguf".len()],
        None => name,
    }
}

/// All the files of the model that this one is a part of, in order.
pub fn parts(name: &str) -> Vec<String> {
    match split_name(name) {
        Some((stem, _, count)) => (1..=count).map(|part| format!("{stem}-{part:05}-of-{count:05}.gguf")).collect(),
        None => vec![name.to_owned()],
    }
}

/// The first file of each model among `names`. Projectors for images and importance matrices are not models.
pub fn models(names: &[String]) -> Vec<&str> {
    let is_model = |name: &&str| {
        let (is_first, name) = (split_name(name).is_none_or(|(_, part, _)| part == 1), name.to_lowercase());
        is_first && is_gguf(&name) && !name.contains("mmproj") && !stem(&name).ends_with("imatrix")
    };
    names.iter().map(String::as_str).filter(is_model).collect()
}

/// Whether `variant` is the whole name, or stands in it between separators. `Q4_K` is not in `x-Q4_K_M`.
fn has_variant(name: &str, variant: &str) -> bool {
    let between_dashes = |text: &str| format!("-{}-", text.to_lowercase().replace(['.', '/'], "-"));
    let (name, variant) = (between_dashes(name), between_dashes(variant));
    name.contains(&variant) || name.contains(&variant.replacen('-', "_", 1))
}

/// The shortest end of each model's name that tells it from the others, which is usually its type.
pub fn variants(names: &[String]) -> Vec<&str> {
    let models = models(names);
    let variant = |name| {
        let stem = stem(name);
        let mut ends = stem.rmatch_indices(['-', '.', '/']).map(|(at, _)| &stem[at + 1..]);
        ends.find(|end| models.iter().filter(|model| has_variant(model, end)).count() == 1).unwrap_or(name)
    };
    models.iter().copied().map(variant).collect()
}

/// The first file of the model that `owner/name:variant` means.
pub fn choose<'a>(names: &'a [String], variant: &str, repository: &str) -> Result<&'a str> {
    let mut chosen = models(names);
    if chosen.is_empty() {
        fail!(Model, "{repository} has no GGUF file; leave out :{variant}");
    }
    let is_exact = chosen.contains(&variant);
    chosen.retain(|&name| if is_exact { name == variant } else { has_variant(name, variant) });
    match chosen[..] {
        [name] => Ok(name),
        [] => fail!(Model, "{repository} has no GGUF file of type {variant}; it has {}", variants(names).join(", ")),
        _ => fail!(Model, "{repository} has several such files; put one after the colon: {}", chosen.join(", ")),
    }
}
