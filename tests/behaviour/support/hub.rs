//! A hub on the loopback interface that serves the tiny checkpoint as `acme/tiny`, well or badly.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::process::Command;
use std::sync::Arc;

use parking_lot::Mutex;
use sha2::Digest;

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
    /// These three spoil only the download of the weights.
    CutShort,
    ErrorPage(u16),
    Corrupt,
}

#[derive(Default)]
struct State {
    manner: Manner,
    requests: Vec<String>,
}

pub struct Hub {
    address: String,
    state: Arc<Mutex<State>>,
}

impl Hub {
    pub fn start(manner: Manner) -> Self {
        let (listener, state) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::new(Mutex::new(State::default())));
        let hub = Self { address: format!("http://{}", listener.local_addr().unwrap()), state: Arc::clone(&state) };
        hub.behave(manner);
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

    /// Each with its headers.
    pub fn requests(&self) -> Vec<String> {
        self.state.lock().requests.clone()
    }

    pub fn weight_downloads(&self) -> usize {
        self.requests().iter().filter(|request| request.starts_with("GET") && request.contains(WEIGHTS)).count()
    }

    pub fn command(&self, home: &Folder, arguments: &str) -> Command {
        let mut command = program::command(home, arguments);
        command.env_remove("HF_HUB_OFFLINE").env("HF_ENDPOINT", &self.address).env("HF_TOKEN", TOKEN);
        command.env("NEXTOK_MODEL", "acme/tiny").env("NO_PROXY", "127.0.0.1").env("no_proxy", "127.0.0.1");
        command
    }

    pub fn run(&self, home: &Folder, arguments: &str) -> program::Ran {
        program::finish(self.command(home, arguments), "")
    }
}

fn answer(mut connection: TcpStream, state: &Mutex<State>) -> std::io::Result<()> {
    let mut lines = BufReader::new(connection.try_clone()?).lines().map_while(Result::ok);
    let request = lines.by_ref().take_while(|line| !line.is_empty()).collect::<Vec<_>>().join("\n");
    let [method, path, ..] = request.split(' ').collect::<Vec<_>>()[..] else { return Ok(()) };
    state.lock().requests.push(request.clone());
    let manner = state.lock().manner;

    let name = ["main", COMMIT].iter().find_map(|at| path.strip_prefix(&format!("/acme/tiny/resolve/{at}/")));
    let file = name.and_then(|name| std::fs::read(fixture("tiny-gpt2").join(name)).ok());
    let hash = |digest: &[u8]| digest.iter().map(|byte| format!("{byte:02x}")).collect::<String>();
    let etag = match &file {
        Some(file) if name == Some(WEIGHTS) => hash(&sha2::Sha256::digest(file)),
        Some(file) => hash(&sha1::Sha1::digest([format!("blob {}\0", file.len()).as_bytes(), file].concat())),
        None => String::new(),
    };
    let is_spoilt = method == "GET" && name == Some(WEIGHTS);
    let (status, mut body) = match (manner, file) {
        (Manner::Silent, _) => {
            lines.for_each(drop);
            return Ok(());
        }
        (Manner::Status(status), _) => (status, format!("no, {TOKEN}").into_bytes()),
        (Manner::ErrorPage(status), _) if is_spoilt => (status, b"<html>Try later</html>".to_vec()),
        (_, Some(file)) => (200, file),
        (_, None) => (404, Vec::new()),
    };
    let length = body.len();
    match manner {
        _ if method == "HEAD" => body.clear(),
        Manner::CutShort if is_spoilt => body.truncate(length * 2 / 5),
        Manner::Corrupt if is_spoilt => body[length / 2] ^= 1,
        _ => {}
    }
    let headers =
        format!("Content-Length: {length}\r\nETag: \"{etag}\"\r\nX-Repo-Commit: {COMMIT}\r\nConnection: close");
    connection.write_all(&[format!("HTTP/1.1 {status} X\r\n{headers}\r\n\r\n").into_bytes(), body].concat())
}
