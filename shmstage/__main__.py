from shmstage._cli import main

main(prog_name="shmstage")
