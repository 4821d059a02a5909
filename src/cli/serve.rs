//! `nextok serve`.

use std::net::TcpListener;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use clap::Args;
use clap::builder::NonEmptyStringValueParser;
use nextok::internal::error::error;
use nextok::internal::server::{Guard, Server};
use nextok::internal::system::{machine_memory, rlimit};
use nextok::{ErrorKind, Settings, Think};

use super::exit::{Outcome, Stop};
use super::options::{ModelOptions, in_range};
use super::{interrupt, terminal};

/// How long a client may take to send a body, or may leave its answer unread.
const CLIENT_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Args)]
pub struct Arguments {
    /// The address to listen on; 0.0.0.0 is every one
    #[arg(long, default_value = "127.0.0.1")]
    host: String,

    /// 0 takes a free one
    #[arg(long, default_value = "8080")]
    port: u16,

    /// Clients must send this as a bearer token. The variable keeps it out of the list of processes
    #[arg(long, value_name = "KEY", env = "NEXTOK_API_KEY", hide_env_values = true, allow_hyphen_values = true)]
    api_key: Option<String>,

    /// Another name that the Host header may have, or * for any. Repeatable
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    allow_host: Vec<String>,

    /// A site whose pages may call the server, such as http://localhost:3000, or * for any. Repeatable
    #[arg(long, value_name = "ORIGIN", value_delimiter = ',')]
    allow_origin: Vec<String>,

    /// A name for the model, which the server reports and requests may use. Repeatable
    #[arg(long, value_name = "NAME", value_delimiter = ',', value_parser = NonEmptyStringValueParser::new())]
    alias: Vec<String>,

    /// For requests that do not say: switch the model's thinking on or off, or end it after N tokens
    #[arg(long, value_name = "on|off|N", allow_negative_numbers = true)]
    think: Option<Think>,

    /// Prompts that run together
    #[arg(short, long, value_name = "N", default_value = "32", value_parser = in_range(1, 4096))]
    batch_size: usize,

    /// Requests that may wait beyond those; more get the status 429
    #[arg(long, value_name = "N", default_value = "256", value_parser = in_range(0, 1 << 20))]
    max_queue: usize,

    /// How long the requests in flight may take after SIGTERM or Ctrl-C
    #[arg(long, value_name = "SECONDS", default_value = "30")]
    shutdown_timeout: u32,

    #[command(flatten)]
    model: ModelOptions,
}

pub fn run(arguments: Arguments) -> Outcome {
    let Arguments { host, port, api_key, mut allow_host, allow_origin, batch_size, max_queue, model: options, .. } =
        arguments;
    let key = api_key.as_deref().map(str::trim);
    if key == Some("") {
        return Err(Stop::usage("the API key is empty; give one, or unset NEXTOK_API_KEY"));
    }
    let unusable = |why| {
        error(ErrorKind::Io, format!("cannot listen on {host} at port {port}: {why}; try another `host` or `port`"))
    };
    let listener = TcpListener::bind((host.trim_matches(['[', ']']), port)).map_err(unusable)?;
    let address = listener.local_addr().map_err(unusable)?;
    if key.is_none() && !address.ip().is_loopback() {
        terminal::warn(&format!("anyone who can reach {address} may use the model; set --api-key or NEXTOK_API_KEY"));
    }
    for origin in allow_origin.iter().filter(|origin| *origin != "*" && *origin != "null" && !origin.contains("://")) {
        terminal::warn(&format!("--allow-origin {origin} matches no page; give its scheme too, as in http://{origin}"));
    }
    rlimit::share_malloc_arenas();
    let mut defaults = Settings::default();
    defaults.think = arguments.think;
    let model = options.load_for(&defaults)?;

    let terminated = Arc::new(AtomicBool::new(false));
    signal_hook::flag::register(signal_hook::consts::SIGTERM, Arc::clone(&terminated)).map_err(unusable)?;
    interrupt::defer();
    if !options.quiet() || port == 0 {
        terminal::note(&format!("serving {} on {} at http://{address}", model.name(), model.device_name()));
    }
    allow_host.push(host.clone());
    let server = Server {
        model,
        given_name: options.placement.source.model(),
        aliases: arguments.alias,
        think: arguments.think,
        write_log: if options.quiet() { |_| () } else { terminal::note },
        listener,
        guard: Guard::new(key, &allow_host, &allow_origin, address.ip()),
        batch_size,
        queue: max_queue,
        request_memory: machine_memory() / 8,
        client_timeout: CLIENT_TIMEOUT,
        grace: Duration::from_secs(arguments.shutdown_timeout.into()),
    };
    if !server.run(move || terminated.load(Ordering::SeqCst) || interrupt::pressed())? {
        terminal::warn("some requests were cut off; --shutdown-timeout gives them longer");
    }
    if interrupt::pressed() { Err(Stop::Interrupted) } else { Ok(()) }
}
