"""Plays one chosen order of faults on a world."""

from dibs.control.jobs import actions, requeue
from dibs.control.jobs.lookup import resolve
from dibs.control.policy import server_settings
from dibs.model.submission import Edit, Submission

PLAIN = {"user_max_gpus": None, "local_job_max_concurrent": None, "fence": False}


class Case:
    def __init__(self, world):
        self.world, self.owner = world, world.server.loop.state.directory.owner
        self.w1, self.w2 = world.workers
        self.ask(lambda service: service.do(server_settings.change_settings, self.owner, PLAIN))
        world.settings |= PLAIN
        self.wait(0.5)

    def wait(self, seconds):
        self.world.timeline.run_until(self.world.timeline.now + seconds)

    def wait_for(self, line):
        story = self.world.timeline.story
        told = len(story)
        while not any(each.endswith(line) for each in story[told:]):
            self.wait(0.001)

    def hold(self, job_id, held):
        self.ask(lambda service: service.do(actions.set_held, self.owner, job_id, held))

    def edit(self, reference, **options):
        target = resolve(self.world.server.loop.state, self.owner, reference)
        self.ask(lambda service: service.editing.edit(self.owner, target, Edit(**options)))

    def ask(self, request):
        asking = self.world.server.program.create_task(request(self.world.server.service))
        self.wait(0.5)
        return asking.result()

    def submit(self, seconds, code=0, traits=(), **options):
        options = {"queue": "a", "target": "worker", "cwd": "/", "grace": 1} | options
        job = Submission(command=["job", str(seconds), str(code), *traits], **options)
        jobs = self.ask(lambda service: service.submissions.submit(self.owner, job, None)).result
        for each in jobs:
            self.world.judge.acknowledged(each.id)
        return jobs[0].id

    def cut_off(self, worker, seconds):
        worker.cut_off_until = self.world.timeline.now + seconds
        worker.link.cut()

    def requeue(self, job_id, force=False):
        self.world.judge.requeue_asked(job_id, len(self.job(job_id).attempts), force)
        self.ask(lambda service: service.do(requeue.requeue, self.owner, job_id, force, None))

    def cancel(self, job_id):
        self.world.judge.may_be_cancelled.add(job_id)
        self.ask(lambda service: service.do(actions.cancel_named, self.owner, [job_id]))

    def job(self, job_id):
        return self.world.server.loop.state.find(job_id)

    def story(self, job_id):
        return [
            event.kind for event in self.world.server.service.queries.events_of(self.job(job_id))
        ]

    def holder(self):
        """The worker that runs something."""
        return self.w1 if self.w1.runs else self.w2
