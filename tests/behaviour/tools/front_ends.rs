//! The flags for tools and thinking in `generate`, `chat`, `batch`, `tokenize` and `explain`.

use serde_json::{Value, json};

use super::{RECORDED, folder};
use crate::support::assert_mentions;
use crate::support::folder::Folder;
use crate::support::program::{command, finish, json_lines};

const CALL: &str = r#"{"name":"light","arguments":{"on":true}}"#;

/// Its one tool can be called in only one way, so the random weights decide nothing.
fn with_light(format: &str) -> Folder {
    let folder = folder(format, true);
    let parameters = json!({"properties": {"on": {"const": true}}, "required": ["on"]});
    let tools = json!([{"type": "function", "function": {"name": "light", "parameters": parameters}}]);
    folder.write("tools.json", tools.to_string());
    folder
}

#[test]
fn generate_prints_a_call_as_a_line_and_keeps_the_thinking_out_of_a_pipe() {
    let folder = with_light("xml");
    let flags = "a -m . -s 1 --tools tools.json --tool-choice light --think 4";
    let result = folder.run(&format!("generate {flags} --json")).json();
    let choice = &result["choices"][0];
    assert_eq!(choice["finish_reason"], "tool_calls");
    assert_eq!(choice["tool_calls"][0]["function"], json!({"name": "light", "arguments": r#"{"on":true}"#}));
    assert_eq!((&result["settings"]["think"], &result["messages"][0]["content"]), (&json!(4), &json!("a")));

    let ran = folder.run(&format!("generate {flags}"));
    let thought = choice["reasoning"].as_str().unwrap();
    let shown = thought.split(|letter: char| letter.is_control()).next().unwrap();
    assert!(ran.stderr.starts_with(shown) && ran.stderr.contains("ended with a tool call"), "{}", ran.stderr);
    assert_eq!(ran.ok(), format!("{CALL}\n"));
    assert_eq!(folder.run(&format!("generate {flags} -q")).stderr, "");
    assert_eq!(
        folder.run(&format!("tokenize {flags} --json")).json()["token_ids"].as_array().unwrap().len(),
        result["prompt_tokens"]
    );
    assert_mentions(folder.run(&format!("explain {flags}")).ok(), &[" think\n", " tools\n"]);

    #[cfg(target_os = "linux")]
    {
        let mut on_terminal = crate::support::program::command_on_a_terminal(&folder, &format!("generate {flags}"));
        on_terminal.current_dir(folder.path()).env_remove("NO_COLOR");
        let screen = finish(on_terminal, "").ok();
        let undimmed = regex::Regex::new("(?s)\x1b\\[2m.*?\x1b\\[0m").unwrap().replace_all(&screen, "");
        assert_eq!(undimmed.trim(), CALL);
    }
}

#[test]
fn a_file_of_tools_may_be_saved_in_several_ways() {
    let folder = with_light("hermes");
    let tools = &RECORDED.tools;
    let tokens = |text: String| {
        folder.write("tools.json", text);
        folder.run("tokenize a -m . --tools tools.json --json")
    };
    let clean = tokens(tools.to_string()).ok();
    let lines = tools.as_array().unwrap().iter().map(|tool| format!("{tool}\r\n\r\n")).collect();
    for saved in [format!("\u{feff}{tools:#}").replace('\n', "\r\n"), json!({"tools": tools}).to_string(), lines] {
        assert_eq!(tokens(saved).ok(), clean);
    }
    tokens(String::new()).fails(2, &["--tools", "empty"]);
    tokens("[{},]".into()).fails(2, &["--tools", "line 1"]);
    folder.run("generate a -m . --tools lost.json").fails(2, &["lost.json"]);
    folder.run("generate a -m . --think maybe").fails(2, &["on, off or a number"]);
    folder.run("generate a -m . --template-arg a=False").fails(2, &["not JSON"]);
    folder.run("generate a -m . --tool-choice required").fails(2, &["--tool-choice", "--tools"]);
}

#[test]
fn chat_takes_a_result_for_each_call_and_saves_both() {
    let folder = with_light("hermes");
    let typed = "/tool early\nhi\n/set tool_choice none\n/set max_tokens 3\n/tool done\n/save chat.json\n";
    let flags = "chat -m . -s 1 --tools tools.json --tool-choice light --think off";
    let ran =
        finish(command(&folder, flags), typed).fails(1, &["no tool call is waiting", "result of light with /tool"]);
    assert!(ran.stdout.starts_with(&format!("{CALL}\n")), "{}", ran.stdout);
    let saved: Value = serde_json::from_slice(&folder.read("chat.json")).unwrap();
    let roles = Vec::from_iter(saved.as_array().unwrap().iter().map(|message| &message["role"]));
    assert_eq!(roles, ["user", "assistant", "tool", "assistant"]);
    assert_eq!((&saved[2]["tool_call_id"], &saved[2]["content"]), (&saved[1]["tool_calls"][0]["id"], &json!("done")));

    assert_eq!(saved[1]["content"], "");

    let typed = "/set tools tools.json\n/set tool_choice light\n/set think off\n/set template_arg a=1\nhi\n";
    assert_eq!(finish(command(&folder, "chat -m ."), typed).ok(), format!("{CALL}\n"));
    assert!(finish(command(&folder, "chat -m . -n 1 --prefill Well"), "hi\n").ok().starts_with("Well"));
}

#[test]
fn chat_keeps_a_call_as_text_for_a_template_that_would_leave_it_out() {
    let folder = with_light("pythonic");
    folder.write("chat_template.jinja", "List of tools: {{ tools }}{% for m in messages %}{{ m.content }}{% endfor %}");
    finish(command(&folder, "chat -m . --tools tools.json --tool-choice light"), "hi\n/save chat.json\n").ok();
    let saved: Value = serde_json::from_slice(&folder.read("chat.json")).unwrap();
    assert!(saved[1]["content"].as_str().unwrap().starts_with("<|tool_call_start|>[light(on="), "{saved}");
}

#[test]
fn batch_takes_the_options_as_flags_as_prefixed_fields_and_in_openais_form() {
    let folder = with_light("xml");
    let tools: Value = serde_json::from_slice(&folder.read("tools.json")).unwrap();
    let body = json!({"messages": [{"role": "user", "content": "a"}], "tools": tools, "tool_choice": "required", "parallel_tool_calls": false});
    let rows = [
        json!({"prompt": "a", "nextok_tools": tools, "nextok_tool_choice": {"function": {"name": "light"}}}),
        json!({"prompt": "a", "tools": tools, "think": "data", "max_tokens": 1}),
        json!({"custom_id": "c", "url": "/v1/chat/completions", "body": body}),
        json!({"custom_id": "d", "url": "/v1/completions", "body": {"prompt": "a", "max_tokens": 1}}),
    ];
    folder.write("rows.jsonl", rows.map(|row| format!("{row}\n")).concat());
    let results = json_lines(&folder.run("batch rows.jsonl -m . --think 2").ok());
    assert_eq!(results[0]["choices"][0]["tool_calls"][0]["function"]["name"], "light");
    assert_eq!((&results[1]["extra"]["tools"], &results[1]["settings"]["tools"]), (&tools, &Value::Null));
    let message = &results[2]["response"]["body"]["choices"][0]["message"];
    assert_eq!((&message["content"], &message["tool_calls"]), (&Value::Null, &results[2]["choices"][0]["tool_calls"]));
    assert_eq!(message["reasoning_content"], results[2]["choices"][0]["reasoning"]);
    assert_eq!((&results[3]["prompt"], &results[3]["settings"]["think"]), (&json!("a"), &Value::Null));

    folder.write("rows.csv", "prompt,nextok_think,nextok_tool_choice\na,OFF,light\nb,3.0,light\n");
    let run = "batch rows.csv -m . --tools tools.json -o out.jsonl";
    folder.run(&format!("{run} --table out.csv")).ok();
    let (whole, table) = (folder.read("out.jsonl"), String::from_utf8(folder.read("out.csv")).unwrap());
    assert_mentions(table, &["text,finish_reason,tool_calls,reasoning,error", &CALL.replace('"', "\"\"")]);
    folder.write("out.jsonl", whole.split_inclusive(|&byte| byte == b'\n').next().unwrap());
    folder.run(&format!("{run} --resume --prefill a")).fails(1, &["--prefill"]);
    folder.run(&format!("{run} --resume")).ok();
    assert_eq!(folder.read("out.jsonl"), whole);
}

#[test]
fn labels_go_with_a_prefill_and_with_thinking_off() {
    let folder = with_light("xml");
    folder.write("rows.txt", "a\n");
    let run = |flags: &str| folder.run(&format!("batch rows.txt -m . --chat --labels yes,no {flags}"));
    let (plain, prefilled) = (run("").json(), run("--think off --prefill Answer:"));
    assert!(!prefilled.stderr.contains("no effect"));
    let prefilled = prefilled.json();
    assert_eq!(prefilled["settings"], json!({"think": "off", "prefill": "Answer:"}));
    assert_ne!(prefilled["labels"], plain["labels"]);
    run("--think on").fails(2, &["--labels", "--think"]);
}

#[test]
fn rows_that_an_earlier_release_refused_for_their_tools_still_resume() {
    let folder = with_light("hermes");
    let tools: Value = serde_json::from_slice(&folder.read("tools.json")).unwrap();
    let result = json!({"role": "tool", "content": null});
    let plain = json!({"messages": [{"role": "user", "content": "a"}]});
    let row = |body: &Value| format!("{}\n", json!({"custom_id": "c", "url": "/v1/chat/completions", "body": body}));
    folder.write("rows.jsonl", row(&plain));
    let first = folder.run("batch rows.jsonl -m . -n 1").ok();
    for (field, value, error) in [
        ("tools", tools, "tools is not supported; leave it out"),
        ("think", json!(1), "think is not a field of this request"),
        ("messages", json!([result]), "messages is not valid: a message's content must be text"),
    ] {
        let mut body = plain.clone();
        let resume = |body: &Value| {
            folder.write("rows.jsonl", row(&plain) + &row(body));
            folder.write("out.jsonl", format!("{first}{}\n", json!({"id": 2, "line": 2, "error": error})));
            folder.run("batch rows.jsonl -m . -n 1 -o out.jsonl --resume")
        };
        assert!(!resume(&body).stderr.contains("failed in an earlier release"));
        body[field] = value;
        resume(&body).fails(3, &["failed in an earlier release"]);
    }
}
