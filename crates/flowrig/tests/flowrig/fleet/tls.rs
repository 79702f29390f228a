//! Checks TLS from clients to routers and servers, from a router to its workers, and between split workers.

use std::io::Write;
use std::net::TcpStream;

use reqwest::blocking::Client;
use reqwest::{Certificate, Identity};
use serde_json::json;
use tempfile::TempDir;

use super::*;

const OWN: &str = "--ssl-certfile own.crt --ssl-keyfile own.key";

/// A folder with the authorities `ca` and `other-ca`, and the certificates `own` and `other` that they have issued.
struct Certificates(TempDir);

impl Certificates {
    fn new() -> Option<Self> {
        if Command::new("openssl").arg("version").output().is_err() {
            assert!(std::env::var_os("CI").is_none(), "the tests of TLS need the openssl program");
            eprintln!("skipped: the openssl program is missing");
            return None;
        }
        let folder = tempfile::tempdir().unwrap();
        let make = |name: &str, more: &str| {
            let key = format!("-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout {name}.key");
            let line = format!("req -x509 -days 2 {key} -subj /CN={name} -out {name}.crt {more}");
            let output = Command::new("openssl").args(line.split_whitespace()).current_dir(&folder).output().unwrap();
            assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        };
        for (authority, name) in [("ca", "own"), ("other-ca", "other")] {
            let extensions = "-addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE";
            make(authority, "");
            make(name, &format!("-CA {authority}.crt -CAkey {authority}.key {extensions}"));
        }
        Some(Self(folder))
    }

    fn start(&self, mut command: Command, flags: &str) -> Result<Server, String> {
        let mut server = Server::start(command.current_dir(&self.0).args(flags.split(' ')))?;
        server.client = self.client(Some("own"));
        Ok(server)
    }

    fn worker(&self, flags: &str) -> Result<Server, String> {
        self.start(worker_command(fixture("chat-bf16"), &[]), flags)
    }

    fn client(&self, identity: Option<&str>) -> Client {
        let read = |name: &str| std::fs::read(self.0.path().join(name)).unwrap();
        let pem = identity.map(|name| [read(&format!("{name}.crt")), read(&format!("{name}.key"))].concat());
        let client = Client::builder().no_proxy().tls_certs_only([Certificate::from_pem(&read("ca.crt")).unwrap()]);
        pem.iter().fold(client, |client, pem| client.identity(Identity::from_pem(pem).unwrap())).build().unwrap()
    }

    /// Returns whether the server answers a client without a certificate, one with `own`, and one with `other`.
    fn answers(&self, server: &Server) -> [bool; 3] {
        [None, Some("own"), Some("other")].map(|name| self.client(name).get(&server.url).send().is_ok())
    }
}

#[test]
fn a_server_speaks_tls_past_a_stalled_handshake_and_only_a_router_that_trusts_it_uses_it() {
    let Some(files) = Certificates::new() else { return };
    let mut server = files.worker(OWN).unwrap();
    let address = server.url.strip_prefix("https://").unwrap().to_owned();
    let mut stalled = TcpStream::connect(&address).unwrap();
    stalled.write_all(&[22, 3, 1]).unwrap();
    assert_eq!(files.answers(&server), [true; 3]);
    assert!(server.client.get(format!("http://{address}/health")).send().is_err());
    for (scheme, status) in [("https", 200), ("http", 403)] {
        let request = server.request("GET", "/v1/models").header("origin", format!("{scheme}://{address}"));
        assert_eq!(request.send().unwrap().status(), status);
    }
    let by_name = server.url.replace("127.0.0.1", "localhost");
    for (url, authority, up) in [(&server.url, "ca", 1), (&server.url, "other-ca", 0), (&by_name, "ca", 0)] {
        let flags = format!("--worker {url} --ssl-ca-certs {authority}.crt");
        let mut router = files.start(router_command(&[]), &flags).unwrap();
        wait_until(|| workers_up(&router) == up);
        router.terminate();
        let log = router.join() + &router.log;
        assert_eq!(log.contains("invalid peer certificate"), up == 0, "{log}");
    }
    server.terminate();
    let log = server.join();
    assert!(log.contains("handshake has failed") && !log.contains("still in progress"), "{log}");
}

#[test]
fn a_split_request_goes_over_mutual_tls() {
    let Some(files) = Certificates::new() else { return };
    let shared = format!("{OWN} --ssl-ca-certs ca.crt --cluster-secret sixteen-letters!");
    let prefill = files.worker(&format!("{shared} --ssl-cert-reqs 2 --role prefill")).unwrap();
    let decode = files.worker(&format!("{shared} --ssl-cert-reqs 2 --role decode --split-min-tokens 32")).unwrap();
    let flags = format!("{shared} --ssl-cert-reqs 1 --worker {} {}", prefill.url, decode.url);
    let router = files.start(router_command(&[]), &flags).unwrap();
    wait_until(|| workers_up(&router) == 2);
    let body = json!({"prompt": tokens(1, 100), "max_tokens": 6, "ignore_eos": true});
    assert_eq!(router.stream(COMPLETIONS, &body).last().unwrap()["choices"][0]["finish_reason"], "length");
    assert!(decode.metric("flowrig_kv_imported_tokens_total") > 0.0);
    assert_eq!(files.answers(&decode), [false, true, false]);
    assert_eq!(files.answers(&router), [true, true, false]);
}

#[test]
fn bad_files_are_refused_before_the_model_is_read() {
    let Some(files) = Certificates::new() else { return };
    for (flags, words) in [
        ("--ssl-certfile absent.crt", "--ssl-certfile absent.crt cannot be read"),
        ("--ssl-certfile own.key", "own.key cannot be used: it has no certificate"),
        ("--ssl-certfile own.crt", "no unencrypted private key"),
        ("--ssl-certfile own.crt --ssl-keyfile other.key", "other.key cannot be used: it is not the key"),
        ("--ssl-certfile absent.crt --dry-run", "--ssl-certfile absent.crt cannot be read"),
        ("--ssl-keyfile own.key", "need --ssl-certfile"),
        ("--ssl-cert-reqs 2 --ssl-ca-certs ca.crt", "need --ssl-certfile"),
        ("--ssl-ca-certs ca.key", "--ssl-ca-certs ca.key cannot be used"),
        (&format!("{OWN} --ssl-cert-reqs 2"), "needs --ssl-ca-certs"),
    ] {
        let error = files.start(flowrig("serve", "./absent"), flags).err().unwrap();
        assert!(error.contains(words), "{error}");
    }
}

#[test]
fn data_parallel_workers_serve_behind_tls_and_a_root_path() {
    let Some(files) = Certificates::new() else { return };
    let flags = format!("{OWN} --ssl-ca-certs ca.crt --root-path /v1 -dp 2");
    let error = files.worker(&format!("{flags} --ssl-cert-reqs 2")).err().unwrap();
    assert!(error.contains("needs --api-key"), "{error}");
    let mut server = files.worker(&format!("{flags} --ssl-cert-reqs 1")).unwrap();
    assert_eq!(files.answers(&server), [true, true, false]);
    let reply = server.post("/v1/v1/completions", &json!({"prompt": "Hi", "max_tokens": 2, "ignore_eos": true}));
    assert_eq!(reply["usage"]["completion_tokens"], 2);
    server.terminate();
    server.join();
}
