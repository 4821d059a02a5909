//! `nextok chat` from a pipe, and the conversation beneath it.

use nextok::internal::api::inside::model_of;
use nextok::internal::chat::{self, Conversation};
use nextok::internal::decode::common_length;
use nextok::{FinishReason, Message};
use serde_json::{Value, json};

use crate::support::folder::Folder;
use crate::support::program::{Ran, command, finish};
use crate::support::{assert_mentions, fixture, settings};

fn talk(folder: &Folder, flags: &str, typed: impl AsRef<[u8]>) -> Ran {
    let mut command = command(folder, &format!("chat -n 3 -s 1 --ignore-eos {flags}"));
    command.env("NEXTOK_MODEL", fixture("tiny-qwen2"));
    finish(command, typed)
}

fn saved(folder: &Folder) -> Vec<(String, String)> {
    let messages: Vec<Value> = serde_json::from_slice(&folder.read("c.json")).unwrap();
    messages
        .iter()
        .map(|message| ["role", "content"].map(|name| message[name].as_str().unwrap().to_owned()).into())
        .collect()
}

#[test]
fn a_pipe_gets_each_reply_as_generate_would_give_it() {
    let folder = Folder::copy_of("tiny-qwen2");
    let first = folder.run("generate hi --system be -m . -n 3 -s 1 --ignore-eos").ok();
    let ran = talk(
        &folder,
        "--system be",
        "\u{feff}hi\r\n\r\nb\\\r\nc\n\"\"\"\n/x\n\n y\n\"\"\"\n/usr/bin\n/save c.json\n/exit\nunread",
    );
    let messages = saved(&folder);
    let of =
        |role: &str| Vec::from_iter(messages.iter().filter(|message| message.0 == role).map(|message| &*message.1));
    assert_eq!((of("system"), of("user")), (vec!["be"], vec!["hi", "b\nc", "/x\n\n y", "/usr/bin"]));
    assert!(ran.stdout.starts_with(&first));
    assert_eq!(ran.ok(), of("assistant").join("\n") + "\n");
}

#[test]
fn commands_edit_the_conversation_and_its_settings() {
    let folder = Folder::empty();
    let after = |typed: &str| {
        talk(&folder, "--system be", format!("{typed}\n/save c.json")).ok();
        saved(&folder)
    };
    let plain = after("a");
    assert_eq!(
        [after("a\nb\n/undo"), after("b\n/CLEAR\na"), after("/set temperature 9\n/set temperature default\na")],
        [(); 3].map(|()| plain.clone())
    );
    assert_mentions(
        talk(&folder, "", "/set seed -1\n/set max_tokens -1").stderr,
        &["seed is off", "max_tokens is off"],
    );
    assert_eq!(after("/set greedy\na"), after("/set temp 0\na"));
    assert_eq!(after("/set logit_bias 70=99\n/set stop \"\\u0064d\"\na")[2].1, "");
    assert_mentions(talk(&folder, "--system be", "/system").stderr, &["removed", "\"be\""]);
    let retried = after("a\n/retry");
    assert_eq!((&retried[..2], retried.len()), (&plain[..2], 3));
    assert!(retried != plain && retried == after("/set --seed=2\na"));
    assert_eq!(
        after("/set logit_bias {\"70\": 99}\n/set max-new-tokens 2\n/system x\na")[..]
            .iter()
            .map(|message| &*message.1)
            .collect::<Vec<_>>(),
        ["x", "a", "dd"]
    );
    assert_mentions(
        talk(&folder, "", "a\n/stats\n/set\n/help").stderr,
        &["seed 1", "of 128 tokens", "top_p 0.95", "/undo"],
    );
}

#[test]
fn a_mistake_is_explained_and_the_conversation_goes_on() {
    let folder = Folder::empty();
    folder.write("notes.txt", "mine");
    folder.write("talk.json", json!([Message::user("mine")]).to_string());
    folder.write("titled.json", json!({"title": "mine", "messages": []}).to_string());
    let cases = [
        ("/undo", "no message"),
        ("/frob", "/help"),
        ("/set top_p 2", "from 0 to 1"),
        ("/set top_q 1", "no option top_q"),
        ("/undo 2", "nothing after it"),
        ("/save talk.json", "has not begun"),
        ("/set samples 2", "one text"),
        ("/set truncate true", "oldest turns"),
        ("/load nothing.json", "nothing.json"),
        ("/load notes.txt", "not a saved conversation"),
        ("/save notes.txt", "another name"),
        ("/save titled.json", "would be lost"),
        ("/save no/such.json", "folder does not exist"),
        (&"x".repeat(200), "shorten"),
    ];
    let expected = talk(&folder, "", "a").ok();
    for (typed, cause) in cases {
        assert_eq!(talk(&folder, "", format!("{typed}\na")).fails(1, &[cause]).stdout, expected);
    }
    assert_eq!(folder.read("notes.txt"), b"mine");
}

/// A release wrote this file, and every later one must load it.
#[test]
fn a_stored_conversation_loads_however_it_was_saved() {
    let (folder, stored) = (Folder::empty(), std::fs::read_to_string(fixture("stored-chat.json")).unwrap());
    let list: Vec<Value> = serde_json::from_str(&stored).unwrap();
    let utf16 = format!("\u{feff}{}", stored.replace('\n', "\r\n")).encode_utf16().flat_map(u16::to_le_bytes).collect();
    let lines: String = list.iter().map(|message| format!("{message}\n")).collect();
    for contents in [stored.clone().into_bytes(), utf16, json!({"messages": list}).to_string().into(), lines.into()] {
        chat::save(&folder.path().join("c.json"), &chat::load(&folder.write("in.json", contents)).unwrap()).unwrap();
        assert_eq!(folder.read("c.json"), stored.as_bytes());
    }
    let in_one_go = talk(&folder, "", "a\n/save c.json\nb").ok();
    assert!(in_one_go.ends_with(&talk(&folder, "", "/load 'c.json'\nb").ok()));
}

#[test]
fn a_turn_prefills_only_what_is_new_and_a_stopped_one_keeps_its_text() {
    let folder = Folder::copy_of("tiny-qwen2");
    let (model, options) = (
        model_of(folder.load().unwrap()),
        settings(json!({"max_tokens": 9, "logit_bias": {"70": 99}, "logprobs": 1, "draft": "off"})),
    );
    let (mut conversation, mut seen) = (Conversation::new(&model).unwrap(), 0);
    for (shown_steps, length) in [(99, 9), (4, 4), (99, 9)] {
        conversation.messages.push(Message::user("hello"));
        let (turn, mut steps) = (conversation.plan(&options).unwrap(), 1..);
        let mut fresh = Conversation::new(&model).unwrap();
        let reply = conversation.reply(&turn, &mut |_| steps.next() < Some(shown_steps)).unwrap();
        assert_eq!(
            [reply.timings.cached_tokens, reply.timings.prefill_tokens],
            [seen, turn.request.prompt().len() - seen]
        );
        assert_eq!(conversation.messages.last().unwrap().content, "d".repeat(length));
        assert_eq!(
            reply.choices.first(),
            fresh.reply(&turn, &mut |_| true).unwrap().choices.first().filter(|_| shown_steps > 9)
        );
        seen = turn.request.prompt().len() + length - 1;
    }
}

#[test]
fn the_oldest_turns_go_and_the_system_message_stays() {
    let folder = Folder::copy_of("tiny-qwen2");
    let model = model_of(folder.load().unwrap());
    let mut conversation = Conversation::new(&model).unwrap();
    conversation.set_system("SYS");
    conversation.messages.extend((1..8).flat_map(|turn| [Message::user(format!("Q{turn}")), Message::assistant("A")]));
    conversation.messages.push(Message::user("LAST"));
    let turn = conversation.plan(&settings(json!({"max_tokens": 20}))).unwrap();
    let kept = &conversation.messages[1 + turn.dropped..];
    let with_system =
        |messages: &[Message]| model.tokenize_chat(&[&[Message::system("SYS")], messages].concat()).unwrap();
    assert_eq!((turn.request.prompt(), &*kept[0].role), (&with_system(kept)[..], "user"));
    assert!(turn.request.prompt().len() <= 108 && with_system(&conversation.messages[turn.dropped - 1..]).len() > 108);

    assert_mentions(
        talk(&folder, "-q", "a\n".repeat(9) + "/save c.json").stderr,
        &["context is full", "oldest 2 messages"],
    );
    assert_eq!(saved(&folder).len(), 18);
}

#[test]
fn a_reply_ends_where_a_small_cache_is_full_and_one_stopped_before_a_word_is_no_message() {
    let folder = Folder::copy_of("tiny-qwen2");
    let mut runtime = folder.load().unwrap();
    runtime.cache_bytes = 96 * runtime.network.shape().cache.bytes_per_token();
    let model = model_of(runtime);
    for (options, reach) in
        [(json!({"max_tokens": 99, "ignore_eos": true}), 96), (json!({"beams": 3, "ignore_eos": true}), 32)]
    {
        let mut conversation = Conversation::new(&model).unwrap();
        conversation.messages.push(Message::user("a"));
        let turn = conversation.plan(&settings(options)).unwrap();
        let choice = conversation.reply(&turn, &mut |_| true).unwrap().choices.remove(0);
        assert_eq!(
            (turn.request.prompt().len() + choice.token_ids.len(), choice.finish_reason),
            (reach + 1, FinishReason::Context)
        );
    }
    let mut conversation = Conversation::new(&model).unwrap();
    conversation.messages.push(Message::user("a"));
    let turn = conversation.plan(&settings(json!({"beams": 2, "ignore_eos": true}))).unwrap();
    conversation.reply(&turn, &mut |_| false).unwrap();
    assert_eq!(conversation.messages, [Message::user("a")]);
}

#[test]
fn two_conversations_that_take_turns_both_stay_cached() {
    let folder = Folder::copy_of("tiny-qwen2");
    folder.write("chat_template.jinja", "{{ messages[0].content }}");
    let model = model_of(folder.load().unwrap());
    let mut conversation = Conversation::new(&model).unwrap();
    let cached = ["1", "2", "1", "2"].map(|digit| {
        conversation.messages = vec![Message::user(digit.repeat(70))];
        let turn = conversation.plan(&settings(json!({"max_tokens": 1}))).unwrap();
        assert_eq!(turn.request.prompt().len(), 70);
        conversation.reply(&turn, &mut |_| true).unwrap().timings.cached_tokens
    });
    assert_eq!(cached, [0, 0, 64, 64]);
}

/// As Qwen3.5's, the template opens a reply with words that it leaves out of earlier turns. With thinking, so it does the
/// reply itself. Otherwise the random replies come back as other tokens from some point on.
#[test]
fn twenty_turns_with_a_running_state_prefill_at_most_64_tokens_beyond_what_is_new() {
    let turns = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ CONTENT }}\n{% endfor %}<|im_start|>assistant\n";
    let templates = [
        turns.replace("CONTENT", "m.content"),
        turns.replace("CONTENT", "m.content if m.role == 'user' else m.content[-9:]") + "<think>\n",
    ];
    for (name, template) in
        ["tiny-lfm2", "tiny-lfm3", "tiny-qwen35"].iter().flat_map(|name| templates.iter().map(move |own| (name, own)))
    {
        let folder = Folder::copy_of(name);
        folder.write("chat_template.jinja", template);
        folder.amend("config.json", json!({"max_position_embeddings": 8192}));
        let model = model_of(folder.load().unwrap());
        let (mut conversation, mut before) = (Conversation::new(&model).unwrap(), Vec::new());
        let options =
            settings(json!({"seed": 1, "max_tokens": 75, "ignore_eos": true, "regex": "[a-z ]{70}.*", "logprobs": 0}));
        for index in 0..20 {
            conversation.messages.push(Message::user("the lamp ".repeat(index % 7)));
            let turn = conversation.plan(&options).unwrap();
            let (prompt, reply) = (turn.request.prompt(), conversation.reply(&turn, &mut |_| true).unwrap());
            let new = prompt.len() - common_length(&before, prompt);
            assert!(reply.timings.prefill_tokens <= new + 64, "{name}, turn {index}: {new} new, {:?}", reply.timings);
            if index == 19 {
                assert_eq!(reply.choices, model.session().run(&turn.request, |_| true).unwrap().choices, "{name}");
            }
            before = [prompt, &reply.choices[0].token_ids].concat();
        }
    }
}

#[test]
fn planning_a_turn_costs_the_same_however_long_the_conversation_is() {
    let folder = Folder::copy_of("tiny-qwen2");
    let model = model_of(folder.load().unwrap());
    let plan_after = |turns: usize, max_tokens: usize| {
        let mut conversation = Conversation::new(&model).unwrap();
        conversation.messages.extend((0..turns).flat_map(|_| [Message::user("Q"), Message::assistant("A")]));
        conversation.messages.push(Message::user("LAST"));
        let turn = conversation.plan(&settings(json!({"max_tokens": max_tokens}))).unwrap();
        (turn, conversation.messages)
    };
    assert_eq!(plan_after(2000, 1).0.messages_rendered, plan_after(200, 1).0.messages_rendered);
    for (turns, max_tokens) in (0..9).flat_map(|turns| [1, 30, 60].map(|max_tokens| (turns, max_tokens))) {
        let (turn, messages) = plan_after(turns, max_tokens);
        let fits = |&start: &usize| model.tokenize_chat(&messages[start..]).unwrap().len() + max_tokens <= 128;
        assert_eq!(turn.dropped, (0..2 * turns).step_by(2).find(fits).unwrap_or(2 * turns));
    }
}

#[test]
fn whatever_is_saved_loads() {
    let folder = Folder::empty();
    let path = folder.path().join("c.json");
    let large = vec![Message::user("x".repeat(1 << 20)); 65];
    chat::save(&path, &large).unwrap();
    assert!(chat::load(&path).unwrap() == large);

    // A message on a line of its own may be nested one level deeper than it could be in a list.
    let deep = format!(r#"{{"role": "user", "content": "a", "x": {}{}}}"#, "[".repeat(126), "]".repeat(126));
    let messages = chat::load(&folder.write("deep.json", deep)).unwrap();
    assert_mentions(
        chat::save(&folder.path().join("d.json"), &messages).unwrap_err(),
        &["not saved", "would not load"],
    );
    assert!(!folder.path().join("d.json").exists());
}
