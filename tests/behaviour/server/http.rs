//! The server on a loopback port, with limits small enough to reach quickly.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use nextok::LoadOptions;
use nextok::internal::api::inside::model_of;
use nextok::internal::server::{Guard, Server};
use serde_json::{Value, json};

use crate::support::folder::Folder;
use crate::support::{assert_mentions, best_isa, fixture, load, settings};

const MIB: usize = 1 << 20;
const LONG_TIMEOUT: Duration = Duration::from_secs(600);

struct Served {
    address: SocketAddr,
    must_stop: Arc<AtomicBool>,
}

impl Served {
    fn start(request_memory: usize, client_timeout: Duration) -> Self {
        Self::with_model(&fixture("tiny-qwen2"), request_memory, client_timeout)
    }

    fn with_model(model: &Path, request_memory: usize, client_timeout: Duration) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        let server = Server {
            model: model_of(load(model, LoadOptions::default().threads(1), best_isa())),
            given_name: "tiny".into(),
            aliases: Vec::new(),
            think: None,
            write_log: |_| (),
            listener,
            guard: Guard::new(None, &[], &[], address.ip()),
            batch_size: 1,
            queue: 0,
            request_memory,
            client_timeout,
            grace: Duration::ZERO,
        };
        let must_stop = Arc::new(AtomicBool::new(false));
        let flag = Arc::clone(&must_stop);
        std::thread::spawn(move || server.run(|| flag.load(Ordering::Relaxed)));
        Self { address, must_stop }
    }

    /// Announces a body that is `missing` bytes longer than the one that it sends.
    fn send(&self, route: &str, body: &str, missing: usize) -> TcpStream {
        let mut stream = TcpStream::connect(self.address).unwrap();
        let head = format!("{route} HTTP/1.1\r\nConnection: close\r\nContent-Length: {}", body.len() + missing);
        stream.write_all(format!("{head}\r\n\r\n{body}").as_bytes()).unwrap();
        stream
    }

    fn ask(&self, route: &str, body: &Value) -> (u16, String) {
        let mut response = String::new();
        self.send(route, &body.to_string(), 0).read_to_string(&mut response).unwrap();
        (response[9..12].parse().unwrap(), response.split_once("\r\n\r\n").unwrap().1.to_owned())
    }

    fn complete(&self, body: &Value) -> (u16, String) {
        self.ask("POST /v1/completions", body)
    }

    fn wait_for(&self, metric: &str, is_reached: impl Fn(usize) -> bool) {
        let is_there = |_| {
            std::thread::sleep(Duration::from_millis(10));
            let (_, text) = self.ask("GET /metrics", &Value::Null);
            let value = text.lines().find_map(|line| line.strip_prefix(&format!("nextok_{metric} ")));
            is_reached(value.unwrap().parse().unwrap())
        };
        assert!((0..30_000).any(is_there), "{metric} never got there");
    }
}

impl Drop for Served {
    fn drop(&mut self) {
        self.must_stop.store(true, Ordering::Relaxed);
    }
}

/// An echo repeats its prompt for each choice, so this takes two steps and gives more than the sockets buffer.
fn large_answer(streams: bool) -> Value {
    let prompt = format!("{}a", "<|im_start|>".repeat(100));
    json!({"prompt": prompt, "echo": true, "n": 128, "logprobs": 20, "max_tokens": 1, "stream": streams})
}

#[test]
fn a_reader_that_stalls_delays_nobody_and_is_dropped_after_the_timeout() {
    for streams in [false, true] {
        let server = Served::start(64 * MIB, Duration::from_millis(500));
        let mut stalled = server.send("POST /v1/completions", &large_answer(streams).to_string(), 0);
        stalled.read_exact(&mut [0; 9]).unwrap();
        // This counts once the engine is done with the request, which found its prompt cached after scoring it.
        server.wait_for("cached_prompt_tokens_total", |tokens| tokens > 0);
        assert_eq!(server.complete(&json!({"prompt": "a", "max_tokens": 1})).0, 200);
        server.wait_for("request_memory_bytes", |bytes| bytes == 0);

        let mut received = Vec::new();
        stalled.read_to_end(&mut received).ok();
        assert!(!String::from_utf8_lossy(&received).contains("\"index\":127"), "the answer was not cut off");
    }
}

#[test]
fn a_long_answer_has_its_length_and_is_never_held_as_text() {
    let server = Served::start(MIB, LONG_TIMEOUT);
    let (status, body) = server.complete(&large_answer(false));
    assert_eq!(status, 200);
    assert!(body.len() > 4 * MIB);
    assert_eq!(serde_json::from_str::<Value>(&body).unwrap()["choices"][127]["index"], 127);
}

#[test]
fn large_bodies_share_a_budget_that_never_holds_back_a_small_one() {
    let server = Served::start(5 * MIB, LONG_TIMEOUT);
    let large = json!({"prompt": "a", "max_tokens": 1, "user": "x".repeat(3 * MIB / 2)});
    let unfinished = server.send("POST /v1/completions", &large.to_string(), 1);
    server.wait_for("request_memory_bytes", |bytes| bytes > 3 * MIB / 2);
    assert_eq!(server.complete(&large).0, 429);
    assert_eq!(server.complete(&json!({"prompt": "a", "max_tokens": 1})).0, 200);
    drop(unfinished);
    server.wait_for("request_memory_bytes", |bytes| bytes == 0);
    assert_eq!(server.complete(&large).0, 200);

    let copied_for_each_prompt = json!({"prompt": vec!["a"; 128], "stop": vec!["x".repeat(4096); 16]});
    let (status, body) = server.complete(&copied_for_each_prompt);
    assert_eq!(status, 400);
    assert_mentions(body, &["memory_limit_exceeded", "2.5 MiB"]);
}

#[test]
fn fields_that_ask_for_nothing_change_nothing() {
    let server = Served::start(64 * MIB, LONG_TIMEOUT);
    let chat = |more: Value| {
        let mut body = json!({"messages": [{"role": "user", "content": "a"}], "seed": 1, "max_tokens": 9});
        body.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
        let (status, text) = server.ask("POST /v1/chat/completions", &body);
        (status, serde_json::from_str::<Value>(&text).unwrap()["choices"].clone())
    };
    let tools = json!([{"type": "function", "function": {"name": "f"}}]);
    let plain = chat(json!({}));
    assert_eq!(plain.0, 200);
    assert_eq!(chat(json!({"tools": tools, "tool_choice": "none"})), plain);
    assert_eq!(chat(json!({"functions": [{"name": "f"}], "function_call": "none"})), plain);
    assert_eq!(chat(json!({"verbosity": "medium"})), plain);
    assert_eq!(chat(json!({"tools": tools, "tool_choice": "auto"})).0, 400);
    assert_eq!(chat(json!({"verbosity": "low"})).0, 400);
}

#[test]
fn a_reasoning_effort_of_none_turns_the_templates_thinking_off() {
    let folder = Folder::copy_of("tiny-qwen2");
    // As in Qwen3's template, thinking is off only if the variable is given and false.
    let template = "{{ messages[0].content }}{% if enable_thinking is false %} with no thinking{% endif %}";
    folder.write("chat_template.jinja", template);
    let server = Served::with_model(folder.path(), 64 * MIB, LONG_TIMEOUT);
    let chat = |content: &str, effort: Value| {
        let messages = json!([{"role": "user", "content": content}]);
        let body = json!({"messages": messages, "seed": 1, "max_tokens": 9, "reasoning_effort": effort});
        let answer: Value = serde_json::from_str(&server.ask("POST /v1/chat/completions", &body).1).unwrap();
        (answer["usage"]["prompt_tokens"].as_u64().unwrap(), answer["choices"].clone())
    };
    assert_eq!(chat("a", json!("none")), chat("a with no thinking", Value::Null));
    assert_ne!(chat("a", json!("none")), chat("a", Value::Null));
}

#[test]
fn headers_are_refused_from_one_byte_past_their_limit() {
    let server = Served::start(MIB, LONG_TIMEOUT);
    let status_for = |bytes: usize| {
        let (start, end) = ("GET /health HTTP/1.1\r\nPadding: ", "\r\n\r\n");
        let padding = "a".repeat(bytes - start.len() - end.len());
        let mut stream = TcpStream::connect(server.address).unwrap();
        stream.write_all(format!("{start}{padding}{end}").as_bytes()).unwrap();
        let mut status_line = String::new();
        stream.take(12).read_to_string(&mut status_line).unwrap();
        status_line
    };
    assert_eq!(status_for(64 << 10), "HTTP/1.1 200");
    assert_eq!(status_for((64 << 10) + 1), "HTTP/1.1 431");
}

#[test]
fn each_sampler_is_a_field_that_gives_the_librarys_text() {
    let server = Served::start(64 * MIB, LONG_TIMEOUT);
    let model = nextok::Model::load(fixture("tiny-qwen2").to_str().unwrap()).unwrap();
    let mut texts = std::collections::BTreeSet::new();
    let fields = json!({
        "top_k": 0, "typical_p": 0.2, "top_n_sigma": 0.5, "dry_multiplier": 50, "xtc_probability": 1, "ban": ["e", "a"],
        "grammar": "start: /[xy]+/",
    });
    for (name, value) in fields.as_object().unwrap() {
        let mut body =
            json!({"seed": 3, "max_tokens": 60, "dry_allowed_length": 0, "xtc_threshold": 0.005, name: value});
        let expected = model.generate(nextok::Request::new("lamp").settings(settings(body.clone()))).unwrap();
        body["prompt"] = "lamp".into();
        let answer: Value = serde_json::from_str(&server.complete(&body).1).unwrap();
        assert_eq!(answer["choices"][0]["text"], expected.text());
        assert!(texts.insert(expected.text().to_owned()), "{name} changes nothing");
    }
    for (name, value) in
        [("ban", json!(vec!["a"; 257])), ("grammar", json!("start: b")), ("n", json!(0)), ("dry_base", json!(0))]
    {
        let (status, answer) = server.complete(&json!({name: value}));
        assert_eq!((status, &serde_json::from_str::<Value>(&answer).unwrap()["error"]["param"]), (400, &json!(name)));
    }
}
