//! The manifests' command, rules and probes, on the real binary.

use serde_json::Value;

use super::read;
use crate::support::{
    http,
    server::{Server, folder_with},
};

#[test]
fn the_pod_starts_and_passes_its_probes() {
    let objects: Vec<Value> = serde_saphyr::from_str_multiple(&read("kubernetes/weirgate.yaml")).unwrap();
    let of_kind = |kind: &str| objects.iter().find(|object| object["kind"] == kind).unwrap();
    let pod = &of_kind("Deployment")["spec"]["template"];
    let container = &pod["spec"]["containers"][0];
    let mount = &container["volumeMounts"][0]["mountPath"];
    let arguments = container["args"].as_array().unwrap().iter();
    let arguments: Vec<_> = arguments.map(|word| if word == mount { "." } else { word.as_str().unwrap() }).collect();
    assert_eq!(arguments[0], "serve");

    let rules = of_kind("ConfigMap")["data"]["rules.yaml"].as_str().unwrap();
    let server = Server::start_in(folder_with(rules), &arguments[1..]);
    assert_eq!(server.ask("key=alice").remaining, 99);
    for probe in ["livenessProbe", "readinessProbe"] {
        assert_eq!(http::get(&server.http, container[probe]["httpGet"]["path"].as_str().unwrap(), b"").status, 200);
    }
    let labels = &pod["metadata"]["labels"];
    assert_eq!(&of_kind("Service")["spec"]["selector"], labels);
    assert_eq!(&of_kind("PodDisruptionBudget")["spec"]["selector"]["matchLabels"], labels);
    assert_eq!(&of_kind("NetworkPolicy")["spec"]["podSelector"]["matchLabels"], labels);
}
