use okdctl_proto::v1::*;

use crate::support::*;

#[tokio::test]
async fn a_rotation_overlaps_both_authorities_and_lists_stragglers() {
    let controller = Controller::start();
    let (present, away, lost) = (
        controller.agent(facts("present")).await,
        controller.agent(facts("away")).await,
        controller.agent(facts("lost")).await,
    );
    let stream = controller.attach(&present, facts("present")).await.unwrap();
    let old_admin = controller.admin_party();

    controller.admin().rotate_authority(Empty {}).await.unwrap();
    assert_ends(stream).await;
    assert_refused(controller.admin().rotate_authority(Empty {}).await, "unfinished");
    let controller = controller.restart();
    assert_refused(controller.attach(&present, facts("present")).await, "previous CA");
    let present = controller.enrol(&present, "", facts("present")).await.unwrap();
    assert_ne!(present.ca, away.ca);
    controller.attach(&present, facts("present")).await.unwrap();

    let renewed = controller.admin().renew_user(RenewRequest { csr_pem: old_admin.csr() }).await.unwrap().into_inner();
    let mut admin = controller.operator(&Party {
        certificate: Some(renewed.certificate_pem),
        ca: renewed.ca_pem,
        ..old_admin.clone()
    });
    let stragglers = admin.get_authority(Empty {}).await.unwrap().into_inner().stragglers;
    assert_eq!(
        stragglers.iter().map(|one| (&*one.name, one.last_seen_ms.is_some())).collect::<Vec<_>>(),
        [("away", true), ("lost", true)]
    );
    controller.attach(&controller.enrol(&away, "", facts("away")).await.unwrap(), facts("away")).await.unwrap();
    assert_refused(admin.retire_authority(RetireRequest { force: false }).await, "would lock out agent ");

    admin.retire_authority(RetireRequest { force: true }).await.unwrap();
    assert!(controller.operator(&Party { ca: present.ca.clone(), ..old_admin }).list_tokens(Empty {}).await.is_err());
    assert_refused(controller.enrol(&lost, "", facts("lost")).await, "UnknownIssuer");
    let found = controller
        .enrol(&Party { ca: present.ca, ..lost }, "", facts("lost"))
        .await
        .expect("the new CA is all that it needs");
    controller.attach(&found, facts("lost")).await.unwrap();
}
