//! Finds the places in a compiled schema where an output could begin something that it can never finish.
//!
//! llguidance allows a token if some rule of the grammar begins with it, and assumes that every rule can be finished.
//! A schema can break that. In a closed object whose `patternProperties` match only names that are already listed, the
//! rule for one more property begins with a comma, and then needs a name that does not exist.

use std::collections::{HashMap, HashSet};

use llguidance::api::ParserLimits;
use llguidance::earley::{CGrammar, CSymIdx};

use crate::error::{Result, fail, fault};

type Symbols = HashSet<CSymIdx>;

/// The symbol `head` stands for the symbols of `body`, one after another.
struct Rule<'a> {
    head: CSymIdx,
    body: &'a [CSymIdx],
}

pub fn refuse_dead_ends(grammar: &CGrammar, limits: &ParserLimits) -> Result<()> {
    let (symbols, rules) = reachable(grammar);
    let is_nullable = |symbol: &CSymIdx| grammar.sym_data(*symbol).is_nullable;
    let lexemes = Symbols::from_iter(symbols.iter().copied().filter(|&symbol| grammar.sym_data(symbol).is_terminal));
    let writable_lexemes = writable(grammar, &lexemes, limits)?;

    // A rule can be begun if its first symbol can, or a later one when all before that may be left out.
    let beginnings = |rule: &Rule| {
        let optional = rule.body.iter().take_while(|symbol| is_nullable(symbol)).count();
        0..rule.body.len().min(optional + 1)
    };
    let openings = rules.iter().flat_map(|rule| beginnings(rule).map(|at| Rule { body: &rule.body[at..=at], ..*rule }));
    let can_begin = derive(writable_lexemes.clone(), &Vec::from_iter(openings));
    let has_dead_end = |mut lexemes: Symbols| {
        lexemes.extend(symbols.iter().copied().filter(is_nullable));
        let can_finish = derive(lexemes, &rules);
        rules.iter().any(|rule| {
            rule.body[beginnings(rule)].iter().any(|symbol| can_begin.contains(symbol))
                && !rule.body.iter().all(|symbol| can_finish.contains(symbol))
        })
    };

    if !has_dead_end(writable_lexemes) {
        return Ok(());
    }
    // If it is still there when every lexeme is taken as writable, only recursion can be the cause.
    if has_dead_end(lexemes) {
        fail!(
            Settings,
            "`json_schema` has a $ref that always leads back to itself; give it a way to end, such as null"
        );
    }
    fail!(
        Settings,
        "`json_schema` could stop the output halfway, since it has a name or a value that no text fits; \
         remove any patternProperties that match only listed names, and check each multipleOf against its bounds"
    )
}

fn reachable(grammar: &CGrammar) -> (Symbols, Vec<Rule<'_>>) {
    let mut symbols = Symbols::from([grammar.start()]);
    let mut pending = vec![grammar.start()];
    let mut rules = Vec::new();
    while let Some(head) = pending.pop() {
        for &rule in grammar.rules_of(head) {
            let body = grammar.rule_rhs(rule).0;
            pending.extend(body.iter().filter(|&&symbol| symbols.insert(symbol)));
            rules.push(Rule { head, body });
        }
    }
    (symbols, rules)
}

/// The lexemes that at least one text matches.
fn writable(grammar: &CGrammar, lexemes: &Symbols, limits: &ParserLimits) -> Result<Symbols> {
    let spec = grammar.lexer_spec();
    let lexer = spec.to_regex_vec(&mut limits.clone());
    let mut lexer = lexer.map_err(|_| fault!(Settings, "`json_schema` is too complex to check; simplify it"))?;
    let matches_something = |symbol: &CSymIdx| {
        let mut alone = spec.alloc_lexeme_set();
        grammar.sym_data(*symbol).lexeme.into_iter().for_each(|lexeme| alone.add(lexeme));
        !lexer.initial_state(&alone).is_dead()
    };
    Ok(lexemes.iter().copied().filter(matches_something).collect())
}

/// Adds to `known` the head of each rule whose whole body is known, until there are no more.
fn derive(mut known: Symbols, rules: &[Rule]) -> Symbols {
    let mut unknown_counts = Vec::from_iter(rules.iter().map(|rule| rule.body.len()));
    let mut uses = HashMap::<CSymIdx, Vec<usize>>::new();
    for (index, rule) in rules.iter().enumerate() {
        rule.body.iter().for_each(|&symbol| uses.entry(symbol).or_default().push(index));
    }
    let mut pending = Vec::from_iter(known.iter().copied());
    while let Some(symbol) = pending.pop() {
        for index in uses.remove(&symbol).unwrap_or_default() {
            unknown_counts[index] -= 1;
            if unknown_counts[index] == 0 && known.insert(rules[index].head) {
                pending.push(rules[index].head);
            }
        }
    }
    known
}
