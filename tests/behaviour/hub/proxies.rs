//! The proxy variables mean what they mean to `huggingface_hub`.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, Shutdown, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use nextok::internal::checkpoint::hub::proxy::Proxies;

use crate::support::folder::Folder;
use crate::support::hub::{Hub, Manner};

/// A proxy on the loopback interface that speaks SOCKS5 and HTTP's CONNECT, and leads only to `hub`.
/// Gives its address, and the count of its connections.
fn start_proxy(hub: &Hub) -> (String, Arc<AtomicUsize>) {
    let (listener, connections) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::new(AtomicUsize::new(0)));
    let proxy = (listener.local_addr().unwrap().to_string(), Arc::clone(&connections));
    let target = hub.address.trim_start_matches("http://").to_owned();
    std::thread::spawn(move || {
        for client in listener.incoming().flatten() {
            connections.fetch_add(1, Ordering::SeqCst);
            let target = target.clone();
            std::thread::spawn(move || tunnel(client, &target));
        }
    });
    proxy
}

fn tunnel(mut client: TcpStream, target: &str) -> io::Result<()> {
    let mut input = BufReader::new(client.try_clone()?);
    if input.fill_buf()?.starts_with(b"CONNECT") {
        input.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty()).for_each(drop);
        client.write_all(b"HTTP/1.1 200 OK\r\n\r\n")?;
    } else {
        // The greeting offers one method. The request ends in an IPv4 address or a counted name, and a port.
        input.read_exact(&mut [0; 3])?;
        client.write_all(&[5, 0])?;
        let mut request = [0; 5];
        input.read_exact(&mut request)?;
        let rest_of_address = if request[3] == 1 { 3 } else { request[4].into() };
        input.read_exact(&mut vec![0; rest_of_address + 2])?;
        client.write_all(&[&[5, 0, 0, 1][..], &Ipv4Addr::LOCALHOST.octets(), &[0, 0]].concat())?;
    }
    let mut from_hub = TcpStream::connect(target)?;
    let mut to_hub = from_hub.try_clone()?;
    std::thread::spawn(move || io::copy(&mut input, &mut to_hub));
    io::copy(&mut from_hub, &mut client)?;
    client.shutdown(Shutdown::Both)
}

#[test]
fn a_download_goes_through_the_proxy_of_its_scheme_unless_its_host_is_exempt() {
    let cases = [
        ("all_proxy", "socks5://", "", true),
        ("HTTP_PROXY", "", "", true),
        ("https_proxy", "http://", "", false),
        ("http_proxy", "http://", "foo, 127.0.0.1", false),
    ];
    for (variable, scheme, no_proxy, is_proxied) in cases {
        let hub = Hub::start(Manner::Honest);
        let (address, connections) = start_proxy(&hub);
        let variables = [(variable, &*format!("{scheme}{address}")), ("no_proxy", no_proxy)];
        hub.run_with(&Folder::empty(), "models pull", &variables).ok();
        assert_eq!(connections.load(Ordering::SeqCst), if is_proxied { hub.requests().len() } else { 0 }, "{variable}");
    }
}

#[test]
fn a_proxy_that_cannot_be_used_is_named_and_not_gone_around() {
    let hub = Hub::start(Manner::Honest);
    let ran = hub.run_with(&Folder::empty(), "models pull", &[("all_proxy", "gopher://me:secret@127.0.0.1")]);
    assert!(!ran.fails(1, &["all_proxy"]).stderr.contains("secret") && hub.requests().is_empty());
}

/// The variables, an address, and the host of the proxy that Python's httpx2 2.18 picks. Nothing is connected to.
const CHOICES: [(&str, &str, &str); 22] = [
    ("http_proxy=a;https_proxy=b;all_proxy=c", "https://hub.test", "b"),
    ("http_proxy=a;ALL_PROXY=c", "https://hub.test", "c"),
    ("http_proxy=a", "https://hub.test", ""),
    ("https_proxy=a;HTTPS_PROXY=b", "https://hub.test", "a"),
    ("https_proxy=;HTTPS_PROXY=b", "https://hub.test", ""),
    ("all_proxy=a;NO_PROXY=x, *", "https://hub.test", ""),
    ("all_proxy=a;NO_PROXY=hub.test;no_proxy=x", "https://hub.test", "a"),
    ("all_proxy=a;no_proxy=Hub.Test", "https://cdn.hub.test", ""),
    ("all_proxy=a;no_proxy=hub.test", "https://myhub.test", "a"),
    ("all_proxy=a;no_proxy=.hub.test", "https://hub.test", "a"),
    ("all_proxy=a;no_proxy=.hub.test", "https://cdn.hub.test", ""),
    ("all_proxy=a;no_proxy=*.hub.test", "https://cdn.hub.test", ""),
    ("all_proxy=a;no_proxy=hub.test:8080", "http://hub.test:8080", ""),
    ("all_proxy=a;no_proxy=hub.test:8080", "http://hub.test:8081", "a"),
    ("all_proxy=a;no_proxy=http://hub.test", "http://hub.test", ""),
    ("all_proxy=a;no_proxy=http://hub.test", "https://hub.test", "a"),
    ("all_proxy=a;no_proxy=127.0.0.0/24", "http://127.0.0.9:81", ""),
    ("all_proxy=a;no_proxy=127.0.0.0/24", "http://127.0.1.9:81", "a"),
    ("all_proxy=a;no_proxy=127.0.0.1:81", "http://127.0.0.1:81", ""),
    ("all_proxy=a;no_proxy=::1", "http://[::1]:81", ""),
    ("all_proxy=a;no_proxy=[::1]:82", "http://[::1]:81", "a"),
    ("all_proxy=a;no_proxy=,", "https://hub.test", "a"),
];

#[test]
fn the_proxy_is_the_one_that_python_picks() {
    for (variables, url, expected) in CHOICES {
        let pairs = variables.split(';').map(|pair| pair.split_once('=').unwrap());
        let proxies = Proxies::from_variables(pairs.map(|(name, value)| (name.into(), value.into())));
        let proxy = proxies.for_url(&url.parse().unwrap()).unwrap();
        assert_eq!(proxy.as_ref().map_or("", |proxy| proxy.host()), expected, "{variables} for {url}");
    }
}
