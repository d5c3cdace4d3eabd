//! Tests of a handle against a publisher and a queue, with the test in the driver's place.

use futures_util::FutureExt;
use mayfly_types::{Code, OrgId, Reason, Status};
use tokio::sync::mpsc::UnboundedReceiver;

use crate::instance::handle::SandboxHandle;
use crate::instance::published::{Publisher, Update};
use crate::instance::request::{Message, Queue, Request};
use crate::model::examples::{self, at};
use crate::model::redact::Redactor;
use crate::model::state_machine::{Event, RequestKind, StateMachine};

struct FakeDriver {
    state: StateMachine,
    publisher: Publisher,
    messages: UnboundedReceiver<Message>,
}

impl FakeDriver {
    fn end(&mut self, reason: Reason) {
        self.state.apply(Event::End(reason), at(1));
        self.publisher.set_state(&self.state);
    }
}

fn sandbox(status: Status) -> (SandboxHandle, FakeDriver) {
    let record = examples::record();
    let state = StateMachine::of(&record.sandbox, at(0)).adopted(status);
    let publisher = Publisher::new(record, &state, None, None);
    let (queue, messages) = Queue::new();
    let handle = SandboxHandle::new(OrgId::system(), publisher.subscribe(), queue, Redactor::default());
    (handle, FakeDriver { state, publisher, messages })
}

#[test]
fn a_reader_sees_an_update_at_once() {
    let (handle, driver) = sandbox(Status::Paused);
    let mut record = handle.record();
    record.sandbox.owner = "grace".into();

    driver.publisher.apply(Update::Record(record));

    assert_eq!(handle.view().owner, "grace");
    assert_eq!(handle.view().status, Status::Paused);
    assert_eq!(handle.refusal().code, Code::Conflict);
}

#[tokio::test]
async fn a_waiting_request_fails_as_soon_as_the_sandbox_ends() {
    let (handle, mut driver) = sandbox(Status::Running);
    let mut pause = Box::pin(handle.transition(RequestKind::Pause, None, false));
    assert!((&mut pause).now_or_never().is_none());

    driver.end(Reason::Idle);

    assert_eq!(pause.await.unwrap_err().code, Code::SandboxEnded);
}

#[tokio::test]
async fn a_sandbox_that_is_left_to_the_next_supervisor_has_not_ended() {
    let (handle, driver) = sandbox(Status::Running);
    drop(driver);

    assert!(handle.ended().now_or_never().is_none());
    assert_eq!(handle.wait_for_tasks().await.unwrap_err().code, Code::NotReady);
    assert_eq!(handle.status(), Status::Running);
}

#[tokio::test]
async fn an_ending_is_still_seen_after_the_driver_has_gone() {
    let (handle, mut driver) = sandbox(Status::Running);
    driver.end(Reason::Requested);
    drop(driver);

    assert_eq!(handle.ended().await.code, Code::SandboxEnded);
}

#[tokio::test]
async fn exclusive_work_gives_its_value_to_the_caller() {
    let (handle, mut driver) = sandbox(Status::Running);
    let serve = async {
        let Some(Message::Request(Request::Exclusive { work, reply, .. })) = driver.messages.recv().await else {
            panic!("the driver got another message");
        };
        reply.send(work(Default::default()).await).unwrap();
    };

    let (value, ()) = tokio::join!(handle.perform(RequestKind::Capture, |_| async { Ok(7) }), serve);

    assert_eq!(value, Ok(7));
}
