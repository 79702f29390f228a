//! Finds workers by following the EndpointSlices of a Kubernetes Service.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};
use std::str::FromStr;
use std::time::Duration;

use flowrig_protocol::client::cause;
use futures_util::StreamExt;
use k8s_openapi::api::discovery::v1::EndpointSlice;
use kube::runtime::reflector::{self, reflector};
use kube::runtime::watcher::{self, Event, watcher};
use kube::{Api, Client};
use tokio::sync::oneshot;
use tracing::{info, warn};

const RETRY_PAUSE: Duration = Duration::from_secs(1);
/// A watch is renewed this often, which is also how a connection that has died silently is noticed.
const WATCH_SECONDS: u32 = 30;
const DEFAULT_PORT: &str = "http";

/// A Service, which a flag writes as `[NAMESPACE/]NAME[:PORT]`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ServiceName {
    namespace: Option<String>,
    name: String,
    port: Option<String>,
}

impl FromStr for ServiceName {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (rest, port) = text.split_once(':').map_or((text, None), |(rest, port)| (rest, Some(port)));
        let (namespace, name) = rest.split_once('/').map_or((None, rest), |(namespace, name)| (Some(namespace), name));
        let is_label = |part: &str| {
            (1..64).contains(&part.len()) && part.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-'))
        };
        if !namespace.into_iter().chain([name]).chain(port).all(is_label) {
            return Err("expected [NAMESPACE/]NAME[:PORT], each of lower-case letters, digits and hyphens");
        }
        Ok(Self { namespace: namespace.map(String::from), name: name.into(), port: port.map(String::from) })
    }
}

impl ServiceName {
    /// Finds the port in a slice by its name, or by the number on which the pods listen.
    fn port(&self, slice: &EndpointSlice) -> Option<u16> {
        let ports = slice.ports.as_deref()?;
        let wanted = self.port.as_deref().unwrap_or(DEFAULT_PORT);
        let port = match ports {
            [only] if self.port.is_none() => only,
            _ => ports.iter().find(|port| {
                port.name.as_deref() == Some(wanted) || wanted.parse().is_ok_and(|number| port.port == Some(number))
            })?,
        };
        port.port?.try_into().ok()
    }

    /// Returns the URLs of the endpoints that are ready. A pod with two kinds of address counts once, by IPv4.
    fn urls<'a>(&self, slices: impl IntoIterator<Item = &'a EndpointSlice>) -> BTreeSet<String> {
        let mut pods = BTreeMap::<_, SocketAddr>::new();
        for slice in slices {
            for endpoint in &slice.endpoints {
                let Some(port) = self.port(slice) else {
                    warn!(service = self.name, "an EndpointSlice lacks the port; name one with --service NAME:PORT");
                    break;
                };
                // The Kubernetes API says that an endpoint without a `ready` condition counts as ready.
                let conditions = endpoint.conditions.as_ref();
                let is_ready = conditions.is_none_or(|is| is.ready != Some(false) && is.terminating != Some(true));
                let ip = endpoint.addresses.first().and_then(|ip| ip.parse::<IpAddr>().ok()).filter(|_| is_ready);
                let Some(address) = ip.map(|ip| SocketAddr::new(ip, port)) else { continue };
                let pod =
                    endpoint.target_ref.as_ref().and_then(|pod| pod.uid.clone()).unwrap_or_else(|| address.to_string());
                pods.entry((pod, port)).and_modify(|first| *first = address.min(*first)).or_insert(address);
            }
        }
        pods.into_values().map(|address| format!("http://{address}")).collect()
    }
}

pub(crate) async fn connect() -> Result<Client, String> {
    let failed = |error| format!("--service needs to run in a pod, or a KUBECONFIG: {error}");
    Client::try_default().await.map_err(failed)
}

/// Calls `on_list` with the Service's URLs whenever they may have changed. The returned future tells when the first
/// list has come, and dropping it stops nothing.
pub(crate) fn follow(
    client: &Client,
    service: ServiceName,
    on_list: impl Fn(BTreeSet<String>) + Send + 'static,
) -> oneshot::Receiver<()> {
    let namespace = service.namespace.as_deref().unwrap_or(client.default_namespace());
    let api = Api::<EndpointSlice>::namespaced(client.clone(), namespace);
    let selector = format!("kubernetes.io/service-name={}", service.name);
    let (slices, writer) = reflector::store();
    let config = watcher::Config::default().labels(&selector).timeout(WATCH_SECONDS);
    let mut events = Box::pin(reflector(writer, watcher(api, config)));
    let (listed, first_list) = oneshot::channel();
    tokio::spawn(async move {
        let mut listed = Some(listed);
        let mut reported = None;
        while let Some(event) = events.next().await {
            match event {
                // A new list replaces the old one only when it is whole.
                Ok(Event::Init | Event::InitApply(_)) => {}
                Ok(event) => {
                    let urls = service.urls(slices.state().iter().map(|slice| &**slice));
                    if reported.take().is_some() || matches!(event, Event::InitDone) {
                        info!(service = service.name, ready = urls.len(), "following a Service");
                    }
                    on_list(urls);
                    listed.take().map(|listed| listed.send(()));
                }
                Err(error) => {
                    let problem = cause(&error);
                    if reported.replace(problem.clone()).is_none_or(|last| last != problem) {
                        warn!(service = service.name, problem, "Kubernetes cannot be watched, so the last list stands");
                    }
                    tokio::time::sleep(RETRY_PAUSE).await;
                }
            }
        }
    });
    first_list
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn urls(service: &str, slices: &[(Value, Value)]) -> Vec<String> {
        let slice = |(ports, endpoints): &(_, _)| {
            serde_json::from_value(json!({"addressType": "IPv4", "ports": ports, "endpoints": endpoints})).unwrap()
        };
        service.parse::<ServiceName>().unwrap().urls(&Vec::from_iter(slices.iter().map(slice))).into_iter().collect()
    }

    #[test]
    fn each_ready_pod_is_listed_once() {
        let port = json!([{"port": 80}]);
        let pod = json!({"uid": "a"});
        let six = json!([{"addresses": ["fd00::1"], "targetRef": pod}, {"addresses": ["fd00::2"]}]);
        let four = json!([
            {"addresses": ["10.0.0.1"], "targetRef": pod, "conditions": {"ready": true}},
            {"addresses": ["10.0.0.2"], "conditions": {"ready": false}},
            {"addresses": ["10.0.0.3"], "conditions": {"ready": true, "terminating": true}},
        ]);
        let slices = [(port.clone(), six), (port, four), (Value::Null, json!([]))];
        assert_eq!(urls("a", &slices), ["http://10.0.0.1:80", "http://[fd00::2]:80"]);
    }

    #[test]
    fn a_port_is_found_by_its_name_or_number() {
        let slices = [(
            json!([{"name": "metrics", "port": 1}, {"name": "http", "port": 2}]),
            json!([{"addresses": ["10.0.0.1"]}]),
        )];
        for (service, port) in [("a", 2), ("space/a:metrics", 1), ("a:1", 1)] {
            assert_eq!(urls(service, &slices), [format!("http://10.0.0.1:{port}")]);
        }
        assert!(urls("a:grpc", &slices).is_empty());
        assert!(["", "A", "a/b/c", "a:", "a,b=c"].iter().all(|text| text.parse::<ServiceName>().is_err()));
    }
}
