//! `/v1/auth/DOMAIN`: nginx, Traefik or Caddy asks about a request that it holds.

use std::{borrow::Cow, net::IpAddr, slice, sync::Once};

use bytes::Bytes;
use http::{HeaderName, Request, Response};
use percent_encoding::percent_decode_str;
use smallvec::SmallVec;
use tonic::Status;
use weirgate_forwarded::{Conflict, client_ip, is_trusted, sole_value};

use super::reply::{self, Failure, JSON};
use crate::{
    api::{Visit, headers},
    rules::{Call, ForwardAuth, Intent},
};

// Traefik and Caddy set the first of each pair, and nginx's custom is the second. A gateway that sets one passes on the
// other as its caller wrote it, so neither may win over the other.
static URI: [HeaderName; 2] = [HeaderName::from_static("x-forwarded-uri"), HeaderName::from_static("x-original-uri")];
static METHOD: [HeaderName; 2] =
    [HeaderName::from_static("x-forwarded-method"), HeaderName::from_static("x-original-method")];

pub async fn answer(domain: &str, request: &Request<Bytes>, visit: Visit<'_>) -> Result<Response<Bytes>, Failure> {
    let (domain, policy) = (percent_decode_str(domain).decode_utf8_lossy(), visit.engine.policy());
    // An unknown domain is left for the engine, which counts it.
    let settings = policy.domain(&domain).map_or_else(Cow::default, |domain| Cow::Borrowed(&domain.forward_auth));
    let original = match Original::read(request, visit.peer, &settings) {
        Ok(original) => original,
        // A denial and not an error, which a gateway may be set to let pass.
        Err(conflict) => {
            let body = headers::body(&format!("Refused: {conflict}."), None, None);
            return Ok(reply::typed(settings.deny_status, JSON, body));
        }
    };
    let decision = visit.engine.decide(&policy, &domain, &original.call(), None).await.map_err(Status::from)?;
    let mut response = match headers::denial_body(&decision) {
        Some(body) => reply::typed(settings.deny_status, JSON, body),
        None => Response::default(),
    };
    headers::render(&decision, |name, value| reply::add_header(&mut response, name, value));
    if decision.allowed()
        && let Some(permit) = decision.new_permit
    {
        reply::add_header(&mut response, "Weirgate-Permit", &permit);
    }
    Ok(response)
}

/// The request that the gateway is asking about.
struct Original<'a> {
    ip: String,
    method: SmallVec<[u8; 16]>,
    /// The path, and what the domain maps.
    others: SmallVec<[(&'a str, &'a [u8]); 4]>,
}

impl<'a> Original<'a> {
    fn read(request: &'a Request<Bytes>, peer: IpAddr, settings: &'a ForwardAuth) -> Result<Self, Conflict> {
        let (headers, mut method, mut others) = (request.headers(), None, SmallVec::new());
        if is_trusted(peer, &settings.trusted_proxies) {
            method = sole_value(headers, &METHOD)?;
            others.extend(sole_value(headers, &URI)?.map(|uri| ("path", uri)));
        } else {
            static WARNING: Once = Once::new();
            let advice = "if that is your gateway, add it to forward_auth.trusted_proxies";
            WARNING
                .call_once(|| tracing::warn!(%peer, "ignoring the forwarded headers of an untrusted peer: {advice}"));
        }
        for (name, header) in &settings.attributes {
            others.extend(sole_value(headers, slice::from_ref(header))?.map(|value| (&**name, value)));
        }
        Ok(Self {
            ip: client_ip(peer, headers, &settings.trusted_proxies).to_string(),
            // Some backends serve `post` as POST.
            method: method.unwrap_or(request.method().as_str().as_bytes()).iter().map(u8::to_ascii_uppercase).collect(),
            others,
        })
    }

    fn call(&self) -> Call<'_> {
        let supplied = [("ip", self.ip.as_bytes()), ("method", &self.method)];
        Call::new(supplied.into_iter().chain(self.others.iter().copied()), Intent::Spend(1))
    }
}
