"""The one pool of worker processes behind ProcessPoolExecutor, Pool and the joblib backend.

    the program's threads            the pool's thread                          worker processes
    ---------------------            -----------------                          ----------------
    submit: pickle, put ---------------------> [ tasks: a map by key ] --lease--> run the task
    cancel: withdraw                 settles each task, <--- [ replies ] <--put------'
    close, abort, kill: ask, wake    runs its callbacks,
                                     replaces the dead ------> Supervisor ---> template or spawn

A worker acknowledges its lease only after it has put the reply. So wherever it dies, its task is either answered or
back in the map, where the next worker runs it again or reports it as lost.

The pool's thread alone changes the state, and ends tasks: new, running, draining, and then ended or broken. Other
threads only add a task or leave a request, each in one step, so Ctrl-C between any two steps loses nothing.
"""
