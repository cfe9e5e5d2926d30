//! An axum app that limits each caller by its address.
//!
//! ```sh
//! cargo run -- serve --limit 3/min
//! cargo run -p weirgate-tower --example axum [WEIRGATE_URL] [LISTEN_ADDR]
//! curl -i 127.0.0.1:3000
//! ```

use std::{env, error::Error, net::SocketAddr, sync::Arc};

use axum::{Extension, Router, routing::get};
use weirgate_tower::{Client, Decision, RateLimitLayer, extract};

async fn hello(Extension(decision): Extension<Arc<Decision>>) -> String {
    match decision.unreachable() {
        Some(cause) => format!("Hello. You are not being limited: {}\n", cause.message()),
        None => format!("Hello. You have {} left.\n", decision.remaining()),
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn Error>> {
    let client = Client::connect(env::args().nth(1).unwrap_or("http://127.0.0.1:8081".into()))?;
    let app = Router::new().route("/", get(hello)).layer(RateLimitLayer::new(client, extract::peer_ip([])));

    let listener = tokio::net::TcpListener::bind(env::args().nth(2).unwrap_or("127.0.0.1:3000".into())).await?;
    println!("Listening on {}", listener.local_addr()?);
    Ok(axum::serve(listener, app.into_make_service_with_connect_info::<SocketAddr>()).await?)
}
