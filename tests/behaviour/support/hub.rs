//! A hub on the loopback interface that serves a tiny checkpoint as `acme/tiny`, well or badly.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use ring::digest::{SHA1_FOR_LEGACY_USE_ONLY, SHA256, digest};

use super::folder::{Folder, WEIGHTS};
use super::{fixture, program};

pub const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";
pub const TOKEN: &str = "hf_not_to_be_printed";

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Manner {
    #[default]
    Honest,
    Status(u16),
    Silent,
    /// As the public hub: the model was renamed, and its weights lie on another host.
    Redirecting,
    /// The rest concern only the download of the weights.
    CutShort,
    /// Takes a range, but sends at most a sixth of the file at a time.
    Flaky,
    /// Answers once it is told to behave otherwise.
    Holding,
    ErrorPage(u16),
    Corrupt,
}

/// What a script does with a request, in place of the usual answer.
pub enum Reply {
    /// A status and header lines, with no body.
    Empty(u16, String),
    Stall,
}

type Script = Box<dyn FnMut(&str) -> Option<Reply> + Send>;

#[derive(Default)]
struct State {
    manner: Manner,
    /// The fixture that is served.
    model: &'static str,
    script: Option<Script>,
    requests: Vec<String>,
}

pub struct Hub {
    pub address: String,
    state: Arc<Mutex<State>>,
}

impl Hub {
    pub fn start(manner: Manner) -> Self {
        Self::serving("tiny-gpt2", manner)
    }

    pub fn serving(model: &'static str, manner: Manner) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let state = Arc::new(Mutex::new(State { model, manner, ..State::default() }));
        let hub = Self { address: format!("http://{}", listener.local_addr().unwrap()), state: Arc::clone(&state) };
        std::thread::spawn(move || {
            for connection in listener.incoming().flatten() {
                let state = Arc::clone(&state);
                std::thread::spawn(move || answer(connection, &state));
            }
        });
        hub
    }

    pub fn behave(&self, manner: Manner) {
        self.state.lock().manner = manner;
    }

    /// `script` sees each request with its headers first, and may answer it.
    pub fn script(&self, script: impl FnMut(&str) -> Option<Reply> + Send + 'static) {
        self.state.lock().script = Some(Box::new(script));
    }

    /// Each with its headers.
    pub fn requests(&self) -> Vec<String> {
        self.state.lock().requests.clone()
    }

    pub fn weight_downloads(&self) -> usize {
        self.requests().iter().filter(|request| is_weight_download(request)).count()
    }

    pub fn command(&self, home: &Folder, arguments: &str) -> Command {
        let mut command = program::command(home, arguments);
        command.env_remove("HF_HUB_OFFLINE").env("HF_ENDPOINT", &self.address).env("HF_TOKEN", TOKEN);
        command.env("NEXTOK_MODEL", "acme/tiny");
        command
    }

    pub fn run(&self, home: &Folder, arguments: &str) -> program::Ran {
        self.run_with(home, arguments, &[])
    }

    pub fn run_with(&self, home: &Folder, arguments: &str, variables: &[(&str, &str)]) -> program::Ran {
        let mut command = self.command(home, arguments);
        command.envs(variables.iter().copied());
        program::finish(command, "")
    }
}

pub fn is_weight_download(request: &str) -> bool {
    request.starts_with("GET") && request.contains(WEIGHTS)
}

fn answer(connection: TcpStream, state: &Mutex<State>) -> std::io::Result<()> {
    let mut lines = BufReader::new(connection.try_clone()?).lines().map_while(Result::ok);
    let request = lines.by_ref().take_while(|line| !line.is_empty()).collect::<Vec<_>>().join("\n");
    let [method, path, ..] = request.split(' ').collect::<Vec<_>>()[..] else { return Ok(()) };
    state.lock().requests.push(request.clone());
    let manner = state.lock().manner;
    let model = state.lock().model;
    let scripted = state.lock().script.as_mut().and_then(|script| script(&request));
    match scripted {
        Some(Reply::Empty(status, headers)) => {
            return respond(connection, status, format!("Content-Length: 0\r\n{headers}").trim_end(), &[]);
        }
        Some(Reply::Stall) => {
            lines.for_each(drop);
            return Ok(());
        }
        None => {}
    }

    let is_redirecting = manner == Manner::Redirecting;
    if let Some(rest) = path.strip_prefix("/acme/tiny/").filter(|_| is_redirecting) {
        return respond(connection, 307, &format!("Location: /acme/renamed/{rest}\r\nContent-Length: 0"), &[]);
    }
    let places = ["main", COMMIT].map(|at| format!("/acme/tiny/resolve/{at}/"));
    let usual_path = path.replace("/renamed/", "/tiny/");
    let name = places.iter().map(String::as_str).chain(["/store/"]).find_map(|at| usual_path.strip_prefix(at));
    let file = name.and_then(|name| std::fs::read(fixture(model).join(name)).ok());
    let is_listing = ["main", COMMIT].iter().any(|at| path == format!("/api/models/acme/tiny/revision/{at}"));
    let file = if is_listing { Some(listing(model)) } else { file };
    let etag = file.as_ref().map(|file| blob_name(name.unwrap_or_default(), file)).unwrap_or_default();
    if is_redirecting && name == Some(WEIGHTS) && !path.starts_with("/store/") {
        let (port, size) = (connection.local_addr()?.port(), file.unwrap().len());
        let linked = format!("X-Linked-ETag: \"{etag}\"\r\nX-Linked-Size: {size}\r\nX-Repo-Commit: {COMMIT}");
        let headers = format!("Location: http://localhost:{port}/store/{WEIGHTS}\r\nContent-Length: 0\r\n{linked}");
        return respond(connection, 302, &headers, &[]);
    }
    let is_spoilt = method == "GET" && name == Some(WEIGHTS);
    while is_spoilt && state.lock().manner == Manner::Holding {
        std::thread::sleep(Duration::from_millis(5));
    }
    let (mut status, mut body) = match (manner, file) {
        (Manner::Silent, _) => {
            lines.for_each(drop);
            return Ok(());
        }
        (Manner::Status(status), _) => (status, format!("no, {TOKEN}").into_bytes()),
        (Manner::ErrorPage(status), _) if is_spoilt => (status, b"<html>Try later</html>".to_vec()),
        (_, Some(file)) => (200, file),
        (_, None) => (404, Vec::new()),
    };
    let (size, request) = (body.len(), request.to_lowercase());
    let start = request.lines().find_map(|line| line.strip_prefix("range: bytes=")?.strip_suffix('-')?.parse().ok());
    if let Some(start) = start.filter(|_| manner == Manner::Flaky) {
        (status, body) = (206, body.split_off(start));
    }
    let length = body.len();
    match manner {
        _ if method == "HEAD" => body.clear(),
        Manner::CutShort if is_spoilt => body.truncate(length * 2 / 5),
        Manner::Flaky if is_spoilt => body.truncate(size.div_ceil(6)),
        Manner::Corrupt if is_spoilt => body[length / 2] ^= 1,
        _ => {}
    }
    let headers = format!("Content-Length: {length}\r\nETag: W/\"{etag}\"\r\nX-Repo-Commit: {COMMIT}");
    respond(connection, status, &headers, &body)
}

fn listing(model: &str) -> Vec<u8> {
    let names = std::fs::read_dir(fixture(model)).unwrap().map(|file| file.unwrap().file_name().into_string().unwrap());
    let files: Vec<_> = names.map(|name| serde_json::json!({"rfilename": name})).collect();
    serde_json::json!({"sha": COMMIT, "siblings": files}).to_string().into()
}

fn respond(mut connection: TcpStream, status: u16, headers: &str, body: &[u8]) -> std::io::Result<()> {
    connection.write_all(
        &[format!("HTTP/1.1 {status} X\r\n{headers}\r\nConnection: close\r\n\r\n").as_bytes(), body].concat(),
    )
}

pub fn blob_name(name: &str, file: &[u8]) -> String {
    let hash = match name {
        WEIGHTS => digest(&SHA256, file),
        _ => digest(&SHA1_FOR_LEGACY_USE_ONLY, &[format!("blob {}\0", file.len()).as_bytes(), file].concat()),
    };
    hash.as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}
