//! `weirgate.v1.Admin`.

mod counters;
mod overrides;
mod top;

use std::{net::SocketAddr, sync::Arc};

use tonic::{Request, Response, Status};
use weirgate_proto::v1::{self, admin_server};

use crate::{
    engine::{Engine, Overrides, Policy},
    rules::{Domain, Rule},
};
pub use counters::explain;

/// How many names an error offers in place of an unknown one.
const MAX_SUGGESTED: usize = 20;

pub struct Admin {
    pub engine: Arc<Engine>,
    pub overrides: Arc<Overrides>,
}

#[tonic::async_trait]
impl admin_server::Admin for Admin {
    async fn explain(&self, request: Request<v1::ExplainRequest>) -> Answer<v1::ExplainResponse> {
        explain(&self.engine, request.get_ref()).await.map(Response::new)
    }

    async fn inspect(&self, request: Request<v1::CallerRequest>) -> Answer<v1::InspectResponse> {
        counters::inspect(&self.engine, request.get_ref()).await.map(Response::new)
    }

    async fn reset(&self, request: Request<v1::CallerRequest>) -> Answer<v1::ResetResponse> {
        self.change(request, |this, request, peer| async move { counters::reset(&this.engine, &request, peer).await })
            .await
    }

    async fn set_override(&self, request: Request<v1::SetOverrideRequest>) -> Answer<v1::SetOverrideResponse> {
        self.change(request, overrides::set).await
    }

    async fn list_overrides(&self, request: Request<v1::ListOverridesRequest>) -> Answer<v1::ListOverridesResponse> {
        overrides::list(self, request.get_ref()).await.map(Response::new)
    }

    async fn remove_override(&self, request: Request<v1::RemoveOverrideRequest>) -> Answer<v1::Override> {
        self.change(request, overrides::remove).await
    }

    async fn top(&self, request: Request<v1::TopRequest>) -> Answer<v1::TopResponse> {
        top::top(&self.engine, request.get_ref()).map(Response::new)
    }
}

type Answer<T> = Result<Response<T>, Status>;

impl Admin {
    /// Runs on a task of its own, so that a change is finished and logged even if its caller goes away.
    async fn change<In, Out: Send + 'static, Work: Future<Output = Result<Out, Status>> + Send + 'static>(
        &self,
        request: Request<In>,
        work: impl FnOnce(Self, In, String) -> Work,
    ) -> Answer<Out> {
        let peer = request.extensions().get::<SocketAddr>().map(ToString::to_string).unwrap_or_default();
        let this = Self { engine: self.engine.clone(), overrides: self.overrides.clone() };
        let task = tokio::spawn(work(this, request.into_inner(), peer));
        task.await.map_err(|error| Status::internal(error.to_string()))?.map(Response::new)
    }
}

/// No name means the default domain, or else the only one.
fn domain<'a>(policy: &'a Policy, name: &str) -> Result<&'a Domain, Status> {
    policy.domain(name).map_or_else(
        || match &policy.rules().domains()[..] {
            [only] if name.is_empty() => Ok(*only),
            all => Err(unknown("domain", all.iter().map(|domain| &*domain.name))),
        },
        Ok,
    )
}

/// No name means no rule in particular.
fn rule<'a>(domain: &'a Domain, name: &str) -> Result<Option<&'a Rule>, Status> {
    match domain.rules.iter().find(|rule| *rule.name == *name) {
        _ if name.is_empty() => Ok(None),
        None => Err(unknown("rule", domain.rules.iter().map(|rule| &*rule.name))),
        found => Ok(found),
    }
}

fn unknown<'a>(noun: &str, known: impl ExactSizeIterator<Item = &'a str>) -> Status {
    let more = if known.len() > MAX_SUGGESTED { ", ..." } else { "" };
    let names: Vec<_> = known.take(MAX_SUGGESTED).collect();
    Status::not_found(format!("unknown {noun}; name one of: {}{more}", names.join(", ")))
}
