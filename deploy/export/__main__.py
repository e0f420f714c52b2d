from deploy.export import main

if __name__ == "__main__":
    main()
