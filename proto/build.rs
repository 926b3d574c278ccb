fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=okdctl");
    let descriptors = protox::compile(["okdctl/v1/operator.proto"], ["."])?;
    tonic_prost_build::configure()
        .btree_map(".")
        // The store and the agent's journal keep these messages as JSON, so field names are a stored format.
        .type_attribute(".", "#[derive(serde::Serialize, serde::Deserialize)]")
        .message_attribute(".", "#[serde(default)]")
        .build_transport(false)
        .compile_fds(descriptors)?;
    Ok(())
}
