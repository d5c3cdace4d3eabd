//! A second rig, for a part that compares two supervisors.

use std::sync::mpsc;
use std::thread::JoinHandle;

use mayfly_qemu_tests::Rig;

type Job = Box<dyn FnOnce(&mut Rig) + Send>;

/// A rig on a thread of its own, since a thread is in only one network namespace.
pub struct SecondRig {
    /// `None` only while this is being dropped.
    jobs: Option<mpsc::Sender<Job>>,
    thread: Option<JoinHandle<()>>,
}

impl SecondRig {
    /// Makes the rig on a new thread, and waits until it is made.
    pub fn start(make: impl FnOnce() -> Rig + Send + 'static) -> Self {
        let (jobs, queue) = mpsc::channel::<Job>();
        let thread = std::thread::spawn(move || {
            let mut rig = make();
            for job in queue {
                job(&mut rig);
            }
        });

        let second = Self { jobs: Some(jobs), thread: Some(thread) };
        second.run(|_| ());
        second
    }

    /// Runs the work on the rig's thread, and gives its value.
    pub fn run<T: Send + 'static>(&self, work: impl FnOnce(&mut Rig) -> T + Send + 'static) -> T {
        let (sender, receiver) = mpsc::channel();
        let job: Job = Box::new(move |rig| sender.send(work(rig)).expect("the caller waits"));
        let jobs = self.jobs.as_ref().expect("it is not dropped");
        jobs.send(job).expect("the rig lives");
        receiver.recv().expect("the rig lives")
    }
}

impl Drop for SecondRig {
    fn drop(&mut self) {
        // The thread ends once its queue is closed.
        self.jobs = None;
        if let Some(thread) = self.thread.take()
            && thread.join().is_err()
        {
            eprintln!("the second rig failed");
        }
    }
}
