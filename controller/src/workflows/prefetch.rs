//! `join --stage` pulls the images that the node will need, so that the join itself downloads nothing.
//!
//! CRI-O shares podman's storage. At its first start it has no containers whose images it could wipe, and no record of
//! an unclean shutdown, so it keeps them.

use std::collections::BTreeSet;

use okdctl_proto::{
    ignition::{MCD_PULL_UNIT, UNIT_DIR},
    names::{ImageRef, NodeName},
    v1::{ConfigSource, Facts, FileState, HostState, PullImage, command::Action},
};

use super::apply;
use crate::{
    cluster::{NodeView, ROLE_PREFIX},
    engine::{Halting, Pace, Run, Step, StepKind},
    fleet::Placement,
};

const PREFETCH: StepKind = StepKind::new("prefetch", Pace::Change, apply::PULL_REMEDY);

/// `config_images` are those that the served config names. Returns the images that could not be pulled.
pub async fn prefetch_images(
    run: &Run,
    source: &ConfigSource,
    config_images: &[String],
    name: &NodeName,
    placement: &Placement,
) -> Halting<Vec<String>> {
    let mcd_image: ImageRef = apply::pull_daemon(run, source).await?.parse()?;
    run.step(&PREFETCH, |step| async move {
        let agent = run.agent.record();
        let node = predict_node(name, &agent.facts, placement);
        let daemon_sets =
            run.operation.list_daemon_sets().await?.iter().filter(|daemon_set| daemon_set.selects_node(&node));
        let images: BTreeSet<_> =
            daemon_sets.flat_map(|daemon_set| daemon_set.images.values()).chain(config_images).collect();
        let mut failed_images = Vec::new();
        for image in images.iter().filter(|image| ***image != *mcd_image) {
            // Another publisher's image may need its pod's own pull secret, or the cluster's internal registry.
            let is_required = get_namespace(image) == get_namespace(&mcd_image);
            match pull_image(&step, source, image, is_required).await {
                Err(error) if is_required => return Err(error),
                Err(error) => {
                    let detail = error.failure.evidence.iter().find_map(|evidence| evidence.lines.last());
                    step.warn(&format!("cannot prefetch {image}: {}", detail.unwrap_or(&error.failure.cause)));
                    failed_images.push(image.to_string());
                }
                Ok(()) => {}
            }
        }
        if agent.facts.coreos {
            step.act(Action::Ensure(build_pull_condition(&mcd_image))).await?;
        }
        step.summarise(format!("{} of {} images", images.len() - failed_images.len(), images.len()));
        Ok(failed_images)
    })
    .await
}

async fn pull_image(step: &Step<'_>, source: &ConfigSource, image: &str, is_required: bool) -> Halting {
    let request = PullImage {
        config: Some(source.clone()),
        image: image.into(),
        pull_secret: step.run.operation.secrets.pull_secret.clone(),
        if_missing: true,
        single_attempt: !is_required,
        ..PullImage::default()
    };
    step.act(Action::PullImage(request)).await.map(drop)
}

/// `quay.io/okd` for `quay.io/okd/scos-content@sha256:…`.
fn get_namespace(image: &str) -> Option<&str> {
    Some(image.rsplit_once('/')?.0)
}

/// The Node as its kubelet will register it, with the labels and taints that the join adds.
fn predict_node(name: &NodeName, facts: &Facts, placement: &Placement) -> NodeView {
    let labels = [
        ("kubernetes.io/hostname", &**name),
        ("kubernetes.io/os", "linux"),
        ("beta.kubernetes.io/os", "linux"),
        ("kubernetes.io/arch", &facts.architecture),
        ("beta.kubernetes.io/arch", &facts.architecture),
        ("node.openshift.io/os_id", &facts.os_id),
        (&format!("{ROLE_PREFIX}worker"), ""),
    ];
    let labels = labels.into_iter().map(|(key, value)| (key.into(), value.into())).chain(placement.labels.clone());
    NodeView {
        name: name.to_string(),
        labels: labels.collect(),
        taints: placement.taints.clone(),
        ..NodeView::default()
    }
}

/// Upstream's unit asks the registry for the manifest even when it has the image, and retries for as long as the
/// registry is unreachable. This drop-in skips the unit unless the image is missing.
fn build_pull_condition(mcd_image: &ImageRef) -> HostState {
    let content = format!(
        "# Written by `okdctl join --stage`, which pulled this image.\n\
         [Service]\nExecCondition=/bin/sh -c '! /usr/bin/podman image exists {mcd_image}'\n"
    );
    let path = format!("{UNIT_DIR}/{MCD_PULL_UNIT}.d/00-okdctl-staged.conf");
    HostState { files: [(path, FileState { content, ..FileState::default() })].into(), ..HostState::default() }
}
