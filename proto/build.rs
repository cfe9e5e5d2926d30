use std::{env, error::Error, fs, path::PathBuf};

use prost::Message;

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=proto");
    let files = protox::compile(["weirgate/v1/rate_limiter.proto", "envoy/service/ratelimit/v3/rls.proto"], ["proto"])?;
    fs::write(PathBuf::from(env::var("OUT_DIR")?).join("descriptors.bin"), files.encode_to_vec())?;
    tonic_prost_build::configure().build_server(false).bytes(".envoy").btree_map(".").compile_fds(files)?;
    Ok(())
}
