"""Requests and replies between programs.

    client --put--> [ requests: one map, in order of their keys ] --lease--> any server
       ^                                                                        |
       +----get---- [ replies: a queue for each client ] <-------put------------+

A server acknowledges its lease only after it has put the reply. So wherever it dies, the request is either answered or
back in the map, and the client drops a second answer. Queues of replies have no limit, so no server ever waits for one.
"""
